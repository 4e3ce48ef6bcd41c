"""Relays a process's output to the container's log, and keeps its end for the exit report."""

from __future__ import annotations

import contextlib
import os
import re
import select
import threading
import time
from collections.abc import Iterator

from laststep.launcher import logged_errors
from laststep_common.protocol.messages import MAX_LOG_LENGTH, LoggedError

_KEPT_BYTES = 1 << 16
_PARTIAL_LINE_MILLISECONDS = 200
_QUIET_MILLISECONDS = 5000  # wakes up to relay what `tail` has read meanwhile
_TRACEBACK = b"Traceback (most recent call last)"
_STACK_DUMP = "Fatal Python error: Aborted"
_MAIN_STACK = re.compile(r"Stack \(most recent call first\):\n((?:  .*\n)+)")
_THREAD_STACK = re.compile(r"[Tt]hread 0x.*\(most recent call first\):\n((?:  .*\n)+)")

_write_lock = threading.Lock()


class OutputRelay:
    """Copies one process's standard output and error to the launcher's own, in whole lines.

    A thread serves each pipe, so the lines of different ranks never mix. A partial line, such as a
    progress bar, is passed on after a short pause.
    """

    def __init__(self) -> None:
        self.traceback_time: float | None = None
        """When the process last printed a Python traceback, as a Unix time, or `None`."""
        self._recent = b""
        self._errors_since_abort: bytes | None = None
        self._read_lock = threading.Lock()
        self._destinations: dict[int, int] = {}
        self._unsent: dict[int, bytes] = {}
        self._threads: list[threading.Thread] = []

    @contextlib.contextmanager
    def pipes(self) -> Iterator[tuple[int, int]]:
        """Yields the descriptors for a new process's stdout and stderr, and then closes them."""
        stdout, stderr = self._pipe_to(1), self._pipe_to(2)
        try:
            yield stdout, stderr
        finally:
            os.close(stdout)
            os.close(stderr)

    def _pipe_to(self, destination: int) -> int:
        """Returns the write end of a new pipe whose content a thread copies to `destination`."""
        source, sink = os.pipe()
        os.set_blocking(source, False)
        self._destinations[source] = destination
        self._unsent[source] = b""
        thread = threading.Thread(target=self._forward, args=(source, destination), daemon=True)
        self._threads.append(thread)
        thread.start()
        return sink

    def expect_stack(self) -> None:
        """Starts keeping the process's standard error, on which a stack dump is about to come."""
        self._errors_since_abort = b""

    def tail(self) -> str:
        """Returns the last lines of the output or, after a stack dump, the main thread's stack."""
        for source in list(self._destinations):
            self._read(source)
        if main := _MAIN_STACK.search((self._errors_since_abort or b"").decode(errors="replace")):
            return main[1].rstrip()[:MAX_LOG_LENGTH]
        text = self._recent.decode(errors="replace")
        _, dumped, dump = text.rpartition(_STACK_DUMP)
        # Any thread may have got the signal, but a whole dump ends with the main one.
        if dumped and (stacks := _THREAD_STACK.findall(dump)):
            return str(stacks[-1]).rstrip()[:MAX_LOG_LENGTH]
        return "\n".join(text.splitlines()[-30:])[-MAX_LOG_LENGTH:]

    def logged_error(self) -> LoggedError | None:
        """Returns the error of CUDA or of a collective in the recent output, if there is one."""
        # C++ frames and the stacks of all threads follow it, so the tail would not reach it.
        for source in list(self._destinations):
            self._read(source)
        return logged_errors.find(self._recent.decode(errors="replace"))

    def flush(self) -> None:
        """Waits up to a second for each pipe to be closed and its content to be relayed."""
        for thread in self._threads:
            thread.join(timeout=1)

    def _read(self, source: int) -> bool:
        """Buffers what the pipe holds now, and returns False once the pipe is closed."""
        with self._read_lock:
            if source not in self._destinations:
                return False
            try:
                data = os.read(source, _KEPT_BYTES)
            except BlockingIOError:
                return True
            if _TRACEBACK in self._recent[-len(_TRACEBACK) + 1 :] + data:
                self.traceback_time = time.time()
            self._recent = (self._recent + data)[-_KEPT_BYTES:]
            if self._errors_since_abort is not None and self._destinations[source] == 2:
                self._errors_since_abort = (self._errors_since_abort + data)[:_KEPT_BYTES]
            self._unsent[source] += data
            if not data:
                del self._destinations[source]
            return bool(data)

    def _forward(self, source: int, destination: int) -> None:
        """Copies whole lines from the pipe `source` to `destination`, until the pipe is closed."""
        poller = select.poll()
        poller.register(source, select.POLLIN)
        more = True
        while more:
            partial = self._unsent[source]
            idle = not poller.poll(_PARTIAL_LINE_MILLISECONDS if partial else _QUIET_MILLISECONDS)
            more = self._read(source)
            with self._read_lock:
                unsent = self._unsent[source]
                whole = idle or not more or len(unsent) >= _KEPT_BYTES
                cut = len(unsent) if whole else max(unsent.rfind(b"\n"), unsent.rfind(b"\r")) + 1
                ready, self._unsent[source] = unsent[:cut], unsent[cut:]
            # Lines that the log refuses are dropped. If this thread ended, the pipe would fill, and
            # the rank would wait in `print` for ever.
            with _write_lock, contextlib.suppress(OSError):
                while ready:
                    select.select([], [destination], [])  # the log's descriptor may be non-blocking
                    ready = ready[os.write(destination, ready) :]
        os.close(source)
