"""Measures how a rank's time divides into restoring, stalling for saves, and training."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal

from laststep_common.protocol.messages import Measures, Timer


class TimeBreakdown:
    """Adds up one rank's seconds of restoring, stalling and training.

    `Job.advance` has no time to read a clock, so a step's time is added when a method of this class
    next sees that the step count has changed.
    """

    def __init__(
        self, current_step: Callable[[], int], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._current_step, self._clock = current_step, clock
        self._lock = threading.Lock()
        self._seconds = {"restore": 0.0, "stall": 0.0, "training": 0.0}
        self._sections: dict[str, Timer] = {}
        self._step: int | None = None
        self._since = 0.0
        self._in_unfinished_step = 0.0
        self._paused = False

    def start(self) -> None:
        """Starts the clock, when the rank has passed the start barrier."""
        with self._lock:
            self._step, self._since = self._current_step(), self._clock()

    @contextlib.contextmanager
    def pause(self, kind: Literal["restore", "stall"]) -> Iterator[None]:
        """Counts the time in the `with` block as a restore or a stall, rather than as training.

        A stall is time for which a save holds up training. These blocks must not nest.
        """
        with self._lock:
            self._book_steps()
            self._in_unfinished_step += self._lap()
            self._paused = True
        try:
            yield
        finally:
            with self._lock:
                self._seconds[kind] += self._lap()
                self._paused = False

    def book_as_restore(self) -> None:
        """Counts all time that has no category yet as time spent restoring a checkpoint.

        This is for a framework that loads its checkpoint after `join` has returned.
        """
        with self._lock:
            self._book_steps()
            self._seconds["restore"] += self._lap()

    def add_to_section(self, name: str, seconds: float) -> None:
        """Adds one use of the `job.section` called `name`, which took `seconds`, to its totals."""
        timer = self._sections.get(name) or Timer()
        self._sections[name] = Timer(timer.count + 1, timer.seconds + seconds)

    def read(self) -> Measures:
        """Returns the totals so far, without the time of a step or pause that is under way."""
        with self._lock:
            self._book_steps()
            return Measures(
                restore_seconds=self._seconds["restore"],
                stall_seconds=self._seconds["stall"],
                training_seconds=self._seconds["training"],
                sections=self._sections.copy(),
            )

    def _book_steps(self) -> None:
        """Adds the time of any steps completed since the last call to the training total."""
        step = self._current_step()
        if self._step is not None and step != self._step and not self._paused:
            self._seconds["training"] += self._in_unfinished_step + self._lap()
            self._step, self._in_unfinished_step = step, 0.0

    def _lap(self) -> float:
        """Returns the seconds since the last call, or since `start`."""
        since, self._since = self._since, self._clock()
        return self._since - since
