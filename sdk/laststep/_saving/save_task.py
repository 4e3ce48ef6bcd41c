"""Runs one call of a state's `save` to its end, on the training thread or in the background."""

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

from laststep._saving.lockstep import Lockstep
from laststep.checkpoint import Checkpoint, State
from laststep.errors import SaveFailed
from laststep_common.backoff import backoff_seconds
from laststep_common.formats.done_files import DoneFile
from laststep_common.formats.files import rank_folder
from laststep_common.protocol.messages import MAX_DECLARED_BY_RANK, SaveResult, printable

log = logging.getLogger("laststep")

MAX_SINGLE_FLUSHES = 64
"""With more undeclared files than this, the whole file system is flushed in one call."""
_RANK_FOLDER = re.compile(r"rank-\d{5,}")


class SaveTask:
    """Runs one save on one rank, from the call of the state's `save` until its files are flushed.

    `blank` is the `SaveResult` with its outcome not filled in yet. The callback `deliver` gets the
    completed result exactly once, whatever happens. `start` and `wait` raise `SaveFailed` if a
    failure may have made this rank skip a collective that the others wait in.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        blank: SaveResult,
        deliver: Callable[[SaveResult], None],
        lockstep: Lockstep | None = None,
        done_file: DoneFile | None = None,
    ) -> None:
        self._done_file = done_file
        self._checkpoint, self._result, self._deliver = checkpoint, blank, deliver
        self._lockstep = lockstep or Lockstep(None, checkpoint.world_size, checkpoint.uuid)
        self._began = time.monotonic()
        self._handle: Any = None
        """The object with `done()` and `result()` that a background save has returned."""
        self._failure: BaseException | None = None
        self._timeout: float | None = None
        self._concluding = threading.Lock()
        self._concluded = threading.Event()
        self._number = 2 * blank.save.ordinal  # of the call of `save`; `result` has the next

    @property
    def may_be_collective(self) -> bool:
        """Whether waiting for this save may run a collective, so that all ranks must wait together.

        That is assumed if the state's `save` has returned a future-like object of its own, rather
        than a `concurrent.futures.Future`.
        """
        return self._handle is not None and not isinstance(self._handle, Future)

    @property
    def is_concluded(self) -> bool:
        """Whether the save has ended, and its result has been delivered."""
        return self._concluded.is_set()

    @property
    def failure(self) -> BaseException | None:
        """The exception that this rank's save has raised, if any."""
        return self._failure

    def start(
        self,
        state: State,
        timeout: float | None,
        write_extras: Callable[[Checkpoint], None] | None = None,
    ) -> None:
        """Calls the state's `save`, after `write_extras` has written laststep's own files.

        A save after which training ends is complete when this returns. For others, a thread polls
        the future-like object that `save` returned, and cancels a `Future` after `timeout` seconds.
        """
        checkpoint = self._checkpoint
        if self._done_file:
            self._done_file.begin()
        try:
            checkpoint.directory.mkdir(parents=True, exist_ok=True)
            if write_extras:
                write_extras(checkpoint)
        except Exception as error:
            self._failure = error  # the state is called even so, or it would skip its collectives
        returned, failure = self._lockstep.run(self._number, lambda: state.save(checkpoint))
        self._handle = returned if hasattr(returned, "result") else None
        stall = time.monotonic() - self._began
        self._result = dataclasses.replace(self._result, stall_seconds=stall)
        if failure is not None:
            self._conclude(failure)
            self._require_lockstep()
        elif checkpoint.blocking or (checkpoint.reason == "preemption" and self.may_be_collective):
            self.wait()  # a notice cannot wait for the next save to call `result()`
        else:
            # Any other kind of handle may be waiting for `result()`, and is never given up.
            self._timeout = timeout if isinstance(self._handle, Future) else None
            threading.Thread(target=self._watch, name="laststep-save", daemon=True).start()

    def wait(self) -> None:
        """Waits until the save is complete and its result is delivered.

        Call it on the training thread, at a step that all ranks share, since `result()` of the
        object that `save` returned may be a collective.
        """
        if self._timeout is not None:
            self._concluded.wait()
        if self.may_be_collective:
            with self._concluding:
                # Also if it has concluded here: another rank may need to know that.
                failure = self._lockstep.run(self._number + 1, self._finalize)[1]
                self._handle, self._failure = None, self._failure or failure
        self._conclude()
        self._require_lockstep()

    def _finalize(self) -> None:
        if not self._concluded.is_set():
            self._handle.result()

    def _require_lockstep(self) -> None:
        """Raises `SaveFailed` if this rank may have skipped a collective that others wait in."""
        if self._lockstep.broken:
            raise SaveFailed(
                f"the save of step {self._checkpoint.step} raised on rank {self._checkpoint.rank} "
                f"({type(self._failure).__name__}: {self._failure}). The other ranks may be in a "
                f"collective that this one has skipped, so training cannot go on in this attempt. "
                f"A save can report a failure that concerns only itself by returning a failed "
                f"concurrent.futures.Future"
            ) from self._failure

    def _watch(self) -> None:
        """Polls the object that `save` returned, on a thread, and reports the save once done."""
        polls = 0
        try:
            while self._handle is not None and not self._is_done():
                polls += 1
                if self._concluded.wait(backoff_seconds(polls, first=0.001, longest=0.02)):
                    return
                if self._timeout is not None and time.monotonic() - self._began > self._timeout:
                    self._handle.cancel()
                    raise TimeoutError(
                        f"given up after {self._timeout:g} s. If a save takes that long, raise "
                        f"spec.timeouts.save"
                    )
        except Exception as error:
            self._conclude(error)
        else:
            self._conclude()

    def _is_done(self) -> bool:
        with self._concluding:  # never `done()` beside a `result()` on the other thread
            return self._concluded.is_set() or self._handle is None or bool(self._handle.done())

    def _conclude(self, failure: BaseException | None = None) -> None:
        """Ends the save: flushes its files, writes its done file and reports its result.

        `failure` is the exception that has already made the save fail, if any. Only the first call
        has an effect.
        """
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
            self._failure = self._failure or failure
            result = self._outcome(self._failure)
            if self._done_file:
                self._done_file.finish(result)
            self._deliver(result)
            self._concluded.set()

    def _complete(self) -> None:
        """Waits for the future that the state's `save` returned, if any, and flushes the files."""
        if self._handle is not None:
            self._handle.result()
        if self._failure is None and not self._checkpoint.memory:
            _flush(self._checkpoint)

    def _outcome(self, failure: BaseException | None) -> SaveResult:
        """Builds the save's `SaveResult` for the sidecar, and logs `failure` if there is one."""
        checkpoint = self._checkpoint
        result = dataclasses.replace(self._result, seconds=time.monotonic() - self._began)
        if failure is None:
            # The sidecars read any further files, as they do undeclared ones.
            files = tuple(checkpoint.declared[:MAX_DECLARED_BY_RANK])
            marks = (printable(f"rank {checkpoint.rank}: {what}") for what in checkpoint.not_finite)
            return dataclasses.replace(result, files=files, not_finite=next(marks, None))
        superseded = checkpoint.superseded.is_set()
        if not superseded:
            log.error("the save of step %d failed", checkpoint.step, exc_info=failure)
        error = f"rank {checkpoint.rank}: {type(failure).__name__}: {failure}"
        return dataclasses.replace(result, error=printable(error), superseded=superseded)


def _flush(checkpoint: Checkpoint) -> None:
    """Flushes to disk the checkpoint's files that this rank may have written.

    Files that the state has passed to `Checkpoint.declare` are skipped, since it has flushed them.
    """
    paths = list(itertools.islice(_undeclared(checkpoint), MAX_SINGLE_FLUSHES + 1))
    if len(paths) <= MAX_SINGLE_FLUSHES:
        for path in paths:
            _sync(path, os.fsync)
    else:  # most are other ranks', and each rank opening them all would be quadratic
        _sync(checkpoint.directory, _sync_file_system)


def _undeclared(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yields the checkpoint's folders, and its files not given to `Checkpoint.declare`.

    Other ranks' folders are left out.
    """
    declared = {checkpoint.directory / file.name for file in checkpoint.declared}
    own = rank_folder(checkpoint.rank)
    for folder, subfolders, names in os.walk(checkpoint.directory):
        if Path(folder) == checkpoint.directory:
            subfolders[:] = [s for s in subfolders if s == own or not _RANK_FOLDER.fullmatch(s)]
        paths = (*(Path(folder, name) for name in names), Path(folder))
        yield from (path for path in paths if path not in declared)


def _sync(path: Path, how: Callable[[int], None]) -> None:
    """Opens `path` and flushes it with `how`. A file that has vanished is no error."""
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
