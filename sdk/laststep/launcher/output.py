"""Passes a process's output on unchanged, in whole lines, and remembers how it ended."""

from __future__ import annotations

import contextlib
import os
import re
import select
import threading
import time
from collections.abc import Iterator

from laststep_common.protocol.messages import MAX_LOG_LENGTH

_KEPT_BYTES = 1 << 16
_PARTIAL_LINE_MILLISECONDS = 200
_QUIET_MILLISECONDS = 5000  # only for what `tail` has read meanwhile
_TRACEBACK = b"Traceback (most recent call last)"
_STACK_DUMP = "Fatal Python error: Aborted"
_MAIN_STACK = re.compile(r"Stack \(most recent call first\):\n((?:  .*\n)+)")
_THREAD_STACK = re.compile(r"[Tt]hread 0x.*\(most recent call first\):\n((?:  .*\n)+)")

_write_lock = threading.Lock()


class OutputRelay:
    def __init__(self) -> None:
        self.traceback_time: float | None = None
        self._recent = b""
        self._errors_since_abort: bytes | None = None
        self._read_lock = threading.Lock()
        self._destinations: dict[int, int] = {}
        self._unsent: dict[int, bytes] = {}
        self._threads: list[threading.Thread] = []

    @contextlib.contextmanager
    def pipes(self) -> Iterator[tuple[int, int]]:
        """Descriptors for a new process's standard output and error."""
        stdout, stderr = self._pipe_to(1), self._pipe_to(2)
        try:
            yield stdout, stderr
        finally:
            os.close(stdout)
            os.close(stderr)

    def _pipe_to(self, destination: int) -> int:
        source, sink = os.pipe()
        os.set_blocking(source, False)
        self._destinations[source] = destination
        self._unsent[source] = b""
        thread = threading.Thread(target=self._forward, args=(source, destination), daemon=True)
        self._threads.append(thread)
        thread.start()
        return sink

    def expect_stack(self) -> None:
        """Keep what comes next on standard error, however much follows it."""
        self._errors_since_abort = b""

    def tail(self) -> str:
        """The last lines. After a stack dump, the main thread's stack."""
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

    def flush(self) -> None:
        for thread in self._threads:
            thread.join(timeout=1)

    def _read(self, source: int) -> bool:
        """Whether there may be more."""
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
            with _write_lock, contextlib.suppress(BrokenPipeError):
                while ready:
                    ready = ready[os.write(destination, ready) :]
        os.close(source)
