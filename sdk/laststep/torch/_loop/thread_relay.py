"""Finds out when a batch that a prefetching thread has drawn reaches the training thread.

Such a thread passes its batches on through a `queue.Queue`. That queue is instrumented, so that a
batch counts as drawn only when the training thread takes it out.
"""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from laststep.torch._introspection import script

T = TypeVar("T")


class ThreadRelay(Generic[T]):
    """Carries events from the threads that draw batches to the training thread.

    The thread that builds the relay is the training thread, and only that thread runs `receive`.
    """

    def __init__(self, receive: Callable[[list[T]], None]) -> None:
        self._receive = receive
        self._training_thread = threading.current_thread()
        self._local = threading.local()
        self.threaded = False
        """Whether another thread has drawn a batch."""
        self.delivered = False
        """Whether a batch from another thread has reached the training thread."""

    @property
    def on_training_thread(self) -> bool:
        """Whether the caller is the training thread."""
        return threading.current_thread() is self._training_thread

    def send(self, events: list[T]) -> None:
        """Delivers `events`, such as that a batch was yielded, to the training thread's callback.

        If a prefetching thread sends them, they are attached to the next item that it puts into a
        `queue.Queue`, and arrive when the training thread takes that item out.
        """
        if self.on_training_thread:
            self._receive(events)
            return
        self.threaded = True
        if not hasattr(self._local, "events"):
            self._local.events = []
            for each in _queues_in_reach():
                self._watch(each)
        self._local.events += events

    def _watch(self, channel: Any) -> None:
        """Patches the `queue.Queue` `channel`, so that events travel along with its items.

        `put` attaches the calling thread's undelivered events to the item, and `get` delivers them.
        """
        if self in (watchers := vars(channel).setdefault("_laststep_watchers", [])):
            return
        watchers.append(self)
        put, get = channel._put, channel._get
        carried: deque[list[T]] = deque()

        # Queue calls these two with its lock held.
        def watched_put(item: Any) -> None:
            carried.append(events := getattr(self._local, "events", []))
            if events:
                self._local.events = []
            put(item)

        def watched_get() -> Any:
            if len(carried) >= channel._qsize() and (events := carried.popleft()):
                self.delivered = self.delivered or self.on_training_thread
                self.send(events)
            return get()

        vars(channel).update(_put=watched_put, _get=watched_get)


def _queues_in_reach() -> list[Any]:
    """Returns each `queue.Queue` in the variables on this thread's stack, or their attributes."""
    values: list[Any] = []
    for frame in script.stack():
        names = frame.f_globals
        values += script.variables(frame).values()
        values += [names[name] for name in frame.f_code.co_names if name in names]
    values += [one for each in values for one in list(getattr(each, "__dict__", {}).values())]
    return [each for each in values if issubclass(type(each), queue.Queue)]
