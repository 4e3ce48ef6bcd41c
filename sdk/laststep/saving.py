"""Runs a state's `save` to its end, on the training thread or behind it."""

from __future__ import annotations

import ctypes
import dataclasses
import errno
import itertools
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from laststep.checkpoint import Checkpoint, State, rank_folder
from laststep.protocol import MAX_DECLARED_BY_RANK, SaveResult, printable

log = logging.getLogger("laststep")

MAX_SINGLE_FLUSHES = 64
_RANK_FOLDER = re.compile(r"rank-\d{5,}")


class Saving:
    """One save of one rank. Whatever happens, `deliver` gets its result exactly once."""

    def __init__(
        self, checkpoint: Checkpoint, blank: SaveResult, deliver: Callable[[SaveResult], None]
    ) -> None:
        self._checkpoint, self._result, self._deliver = checkpoint, blank, deliver
        self._began = time.monotonic()
        self._handle: Any = None
        self._timeout: float | None = None
        self._concluding = threading.Lock()
        self._concluded = threading.Event()

    def start(self, state: State, timeout: float | None) -> None:
        failure = None
        try:
            self._checkpoint.directory.mkdir(parents=True, exist_ok=True)
            returned = state.save(self._checkpoint)
            self._handle = returned if hasattr(returned, "result") else None
        except Exception as error:
            failure = error
        stall = time.monotonic() - self._began
        self._result = dataclasses.replace(self._result, stall_seconds=stall)
        # A notice cannot wait for the next save to call `result()`.
        may_linger = self._handle is not None and not isinstance(self._handle, Future)
        pressed = self._checkpoint.reason == "preemption" and may_linger
        if failure or self._checkpoint.blocking or pressed:
            self._conclude(failure)
        else:
            # Any other kind of handle may be waiting for `result()`, and is never given up.
            self._timeout = timeout if isinstance(self._handle, Future) else None
            threading.Thread(target=self._watch, name="laststep-save", daemon=True).start()

    def wait(self) -> None:
        """On the training thread, at a step that all ranks share: `result()` may be collective."""
        if self._timeout is not None:
            self._concluded.wait()
        self._conclude()

    def _watch(self) -> None:
        pause = 0.001
        try:
            while self._handle is not None and not self._is_done():
                if self._concluded.wait(pause):
                    return
                pause = min(pause * 1.5, 0.02)
                if self._timeout is not None and time.monotonic() - self._began > self._timeout:
                    self._handle.cancel()
                    raise TimeoutError(f"given up after {self._timeout:g} s")
        except Exception as error:
            self._conclude(error)
        else:
            self._conclude()

    def _is_done(self) -> bool:
        with self._concluding:  # never `done()` beside a `result()` on the other thread
            return self._concluded.is_set() or bool(self._handle.done())

    def _conclude(self, failure: BaseException | None = None) -> None:
        with self._concluding:
            if self._concluded.is_set():
                return
            try:
                if failure is None:
                    self._complete()
            except BaseException as error:
                if isinstance(error, (KeyboardInterrupt, SystemExit)):
                    raise
                failure = error  # asyncio's CancelledError, for one, is no Exception
            self._deliver(self._outcome(failure))
            self._concluded.set()

    def _complete(self) -> None:
        if self._handle is not None:
            self._handle.result()
        _flush(self._checkpoint)

    def _outcome(self, failure: BaseException | None) -> SaveResult:
        checkpoint = self._checkpoint
        result = dataclasses.replace(self._result, seconds=time.monotonic() - self._began)
        if failure is None:
            # The sidecars read any further files, as they do undeclared ones.
            files = tuple(checkpoint.declared[:MAX_DECLARED_BY_RANK])
            return dataclasses.replace(result, files=files)
        log.error("the save of step %d failed", checkpoint.step, exc_info=failure)
        error = f"rank {checkpoint.rank}: {type(failure).__name__}: {failure}"
        return dataclasses.replace(result, error=printable(error))


def _flush(checkpoint: Checkpoint) -> None:
    """Make durable whatever this rank may have written without declaring it."""
    paths = list(itertools.islice(_undeclared(checkpoint), MAX_SINGLE_FLUSHES + 1))
    if len(paths) <= MAX_SINGLE_FLUSHES:
        for path in paths:
            _sync(path, os.fsync)
    else:  # most are other ranks', and each rank opening them all would be quadratic
        _sync(checkpoint.directory, _sync_file_system)


def _undeclared(checkpoint: Checkpoint) -> Iterator[Path]:
    declared = {checkpoint.directory / file.name for file in checkpoint.declared}
    own = rank_folder(checkpoint.rank)
    for folder, subfolders, names in os.walk(checkpoint.directory):
        if Path(folder) == checkpoint.directory:
            subfolders[:] = [s for s in subfolders if s == own or not _RANK_FOLDER.fullmatch(s)]
        paths = (*(Path(folder, name) for name in names), Path(folder))
        yield from (path for path in paths if path not in declared)


def _sync(path: Path, how: Callable[[int], None]) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            how(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):  # another rank's temporary file
            raise


def _sync_file_system(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
