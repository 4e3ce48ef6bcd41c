"""How long a rank works on a step: the step's time, less its waits for other ranks.

All ranks of a synchronous job have the same step time. The one that holds the rest back is the one
that never has to wait. `collectives` says when a wait begins and ends.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import Any, Protocol

from laststep_common.protocol.messages import Work

SAMPLES = 32
SECONDS_BETWEEN_SAMPLES = 0.25


class Timeline(Protocol):
    """Where a rank's work happens. A GPU comes to a mark long after the host has made it."""

    def mark(self) -> Any: ...

    def has_passed(self, mark: Any) -> bool: ...

    def seconds(self, earlier: Any, later: Any) -> float: ...

    def is_live(self) -> bool:
        """Not while a graph is being recorded, to be run later."""


class HostTimeline:
    mark = staticmethod(time.perf_counter)

    def has_passed(self, mark: float) -> bool:
        return True

    def seconds(self, earlier: float, later: float) -> float:
        return later - earlier

    def is_live(self) -> bool:
        return True


class Workload:
    """A sample runs from the end of one step's last wait to the end of the next step's."""

    def __init__(
        self,
        rank: int,
        timeline: Timeline,
        current_step: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.work: Work | None = None
        """Once there are enough samples."""
        self._rank, self._timeline = rank, timeline
        self._current_step, self._clock = current_step, clock
        self._step = -1
        self._due = 0.0
        self._steps_to_watch = 0
        self._depth = 0
        self._origin: Any = None
        self._marks: list[Any] = []
        """The beginnings and ends of this step's waits, in turn."""
        self._unread: collections.deque[list[Any]] = collections.deque(maxlen=SAMPLES)
        self._samples: collections.deque[tuple[float, float]] = collections.deque(maxlen=SAMPLES)

    def is_watching(self) -> bool:
        """Ask before each wait: most steps of a fast job are not measured."""
        if (step := self._current_step()) != self._step:
            if not self._timeline.is_live():
                return False
            self._turn_to(step)
        return self._steps_to_watch > 0 and self._timeline.is_live()

    def begin_wait(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._marks.append(self._timeline.mark())

    def end_wait(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._marks.append(self._timeline.mark())

    def _turn_to(self, step: int) -> None:
        marks, whole = self._marks, self._marks and not self._depth
        if whole and self._origin is not None:
            self._unread.append([self._origin, *marks])
        self._origin = marks[-1] if whole and step == self._step + 1 else None
        self._step, self._marks, self._depth = step, [], 0
        self._steps_to_watch -= 1
        if (now := self._clock()) >= self._due:
            self._due, self._steps_to_watch = now + SECONDS_BETWEEN_SAMPLES, 2
        while self._unread and all(map(self._timeline.has_passed, reversed(self._unread[0]))):
            self._take_sample(self._unread.popleft())

    def _take_sample(self, marks: list[Any]) -> None:
        seconds = self._timeline.seconds
        # Marks on different streams of a GPU may come out of order.
        working = max(sum(map(seconds, marks[::2], marks[1::2])), 0.0)
        self._samples.append((working, max(seconds(marks[0], marks[-1]), working)))
        if len(self._samples) == SAMPLES:
            work, whole = map(sorted, zip(*self._samples, strict=True))
            median, quartile = SAMPLES // 2, SAMPLES // 4
            self.work = Work(self._rank, work[median], work[quartile], whole[median])
