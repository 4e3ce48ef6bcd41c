"""Measures how long a rank works on a step: the step's time, less its waits for other ranks.

All ranks of a synchronous job have the same step time. The straggler is the rank that never has to
wait. The module `collectives` reports when a wait begins and ends.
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
    """A clock for the place where a rank's work happens: the host, or a GPU's stream.

    A mark is a timestamp in that clock, such as a CUDA event. A GPU may reach it long after the
    host has made it.
    """

    def mark(self) -> Any:
        """Returns a timestamp that is taken when the work dispatched so far has finished."""

    def has_passed(self, mark: Any) -> bool:
        """Returns whether the device has finished the work queued before the timestamp `mark`."""

    def seconds(self, earlier: Any, later: Any) -> float:
        """Returns the time between two timestamps from `mark`, once both have been reached."""

    def is_live(self) -> bool:
        """Returns whether work really runs now, rather than being captured in a CUDA graph."""


class HostTimeline:
    """A `Timeline` for work on the CPU, where a mark is simply the current time."""

    mark = staticmethod(time.perf_counter)

    def has_passed(self, mark: float) -> bool:
        """Returns `True`: on the CPU, all work before a timestamp is done when it is taken."""
        return True

    def seconds(self, earlier: float, later: float) -> float:
        """Returns the time between two readings of `time.perf_counter`."""
        return later - earlier

    def is_live(self) -> bool:
        """Returns `True`: unlike work in a CUDA graph capture, work on the CPU always runs now."""
        return True


class Workload:
    """Measures how long one rank computes in a step, without its waits for other ranks.

    The rank that computes longest is the job's straggler. A step is timed from the end of the
    previous step's last wait to the end of its own last wait.
    """

    def __init__(
        self,
        rank: int,
        timeline: Timeline,
        current_step: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.work: Work | None = None
        """The rank's typical working time and step time, or `None` until enough steps are timed."""
        self._rank, self._timeline = rank, timeline
        self._current_step, self._clock = current_step, clock
        self._step = -1
        self._due = 0.0
        self._steps_to_watch = 0
        self._depth = 0
        self._origin: Any = None
        self._marks: list[Any] = []
        """The timestamps at which this step's waits for other ranks began and ended, in turn."""
        self._unread: collections.deque[list[Any]] = collections.deque(maxlen=SAMPLES)
        self._samples: collections.deque[tuple[float, float]] = collections.deque(maxlen=SAMPLES)

    def is_watching(self) -> bool:
        """Returns whether the current step is one whose waits for other ranks are to be timed.

        To keep the cost low, only two steps in a row are timed every `SECONDS_BETWEEN_SAMPLES`.
        """
        if (step := self._current_step()) != self._step:
            if not self._timeline.is_live():
                return False
            self._begin_step(step)
        return self._steps_to_watch > 0 and self._timeline.is_live()

    def begin_wait(self) -> None:
        """Records that the rank begins to wait for the others. Waits may nest."""
        self._depth += 1
        if self._depth == 1:
            self._marks.append(self._timeline.mark())

    def end_wait(self) -> None:
        """Records the end of the wait that `begin_wait` has begun."""
        self._depth -= 1
        if self._depth == 0:
            self._marks.append(self._timeline.mark())

    def _begin_step(self, step: int) -> None:
        """Closes the previous step's timing, and decides whether the new `step` is to be timed.

        It also evaluates the earlier steps whose timestamps the GPU has reached by now.
        """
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
        """Computes one step's duration with and without its waits, and updates the medians.

        `marks` holds the timestamp of the step's start, and then those of the start and the end of
        each wait for other ranks. The medians are in `work`.
        """
        seconds = self._timeline.seconds
        # Marks on different streams of a GPU may come out of order.
        working = max(sum(map(seconds, marks[::2], marks[1::2])), 0.0)
        self._samples.append((working, max(seconds(marks[0], marks[-1]), working)))
        if len(self._samples) == SAMPLES:
            work, whole = map(sorted, zip(*self._samples, strict=True))
            median, quartile = SAMPLES // 2, SAMPLES // 4
            self.work = Work(self._rank, work[median], work[quartile], whole[median])
