"""Threads for writes. Unlike an executor's, they hold up no exit when storage stops answering."""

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
"""Of the whole process, since a script may build a new State for each save."""


class BackgroundWrite:
    """Cancelling its `future` gives it up. `work` is handed a way to ask whether that happened."""

    def __init__(self, work: Callable[[Callable[[], bool]], None]) -> None:
        self.future: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(work,), name="laststep-save", daemon=True
        )
        self._thread.start()
        _writes[:] = [*(write for write in _writes if write.running), self]

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    @property
    def abandoned(self) -> bool:
        return self.future.cancelled() and self.running

    def wait(self) -> None:
        """Until it ends or is given up."""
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
    """Each abandoned write keeps its staging memory and its threads."""
    if (count := sum(write.abandoned for write in _writes)) > _MAX_ABANDONED:
        raise OSError(
            f"the checkpoint storage is not answering: {count} earlier saves were given up and "
            "are still stuck in a write. No save starts until one of them ends."
        )


def run_in_threads(tasks: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """The tasks' results. A failure is raised once no task is running any more."""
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
