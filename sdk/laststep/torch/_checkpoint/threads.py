"""Runs a save's writes in daemon threads.

Unlike the threads of an executor, these do not delay the process's exit if the storage hangs.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import TypeVar

T = TypeVar("T")

_MAX_ABANDONED = 1
_writes: list[BackgroundWrite] = []
"""The running writes of the whole process, since a script may build a State for each save."""


class BackgroundWrite:
    """Runs `work` in a thread, and reports the result in `future`.

    Cancelling the future abandons the write. `work` gets a function that says whether that has
    happened.
    """

    def __init__(self, work: Callable[[Callable[[], bool]], None]) -> None:
        self.future: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="laststep-save", daemon=True
        )
        self._thread.start()
        _writes[:] = [*(write for write in _writes if write.running), self]

    @property
    def running(self) -> bool:
        """Whether the write's thread is still alive."""
        return self._thread.is_alive()

    @property
    def abandoned(self) -> bool:
        """Whether the write has been cancelled while its thread is still stuck in it."""
        return self.future.cancelled() and self.running

    def wait(self) -> None:
        """Blocks until the write has ended or has been cancelled."""
        with contextlib.suppress(CancelledError):
            self.future.exception()

    def _run(self, work: Callable[[Callable[[], bool]], None]) -> None:
        # The future stays pending until the end, since a running one cannot be cancelled.
        try:
            work(self.future.cancelled)
        except BaseException as error:
            if self.future.set_running_or_notify_cancel():
                self.future.set_exception(error)
        else:
            if self.future.set_running_or_notify_cancel():
                self.future.set_result(None)


def require_storage_responding() -> None:
    """Raises `OSError` if too many cancelled writes are still stuck in the storage."""
    # Each of those keeps its staging buffer and its threads.
    if (count := sum(write.abandoned for write in _writes)) > _MAX_ABANDONED:
        raise OSError(
            f"the checkpoint storage is not answering: {count} earlier saves were given up and "
            "are still stuck in a write. No save starts until one of them ends. Check the "
            "checkpoint volume and its server."
        )


def run_in_threads(tasks: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """Runs the tasks on at most `threads` threads, and returns their results in order.

    A task's exception is raised only once no task is running any more.
    """
    futures: list[Future[T]] = [Future() for _ in tasks]
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    for index in range(len(tasks)):
        waiting.put(index)

    def work() -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                index = waiting.get_nowait()
                try:
                    futures[index].set_result(tasks[index]())
                except BaseException as error:
                    futures[index].set_exception(error)

    pool = [
        threading.Thread(target=work, name="laststep-write", daemon=True) for _ in tasks[:threads]
    ]
    for thread in pool:
        thread.start()
    for thread in pool:
        thread.join()
    return [future.result() for future in futures]
