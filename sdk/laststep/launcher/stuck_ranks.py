"""Finds the ranks that the kernel no longer runs, while their step is overdue.

A rank counts only if its main thread has not been scheduled at all for a long time. So a profiler's
pauses and a slow disk, whose reads do return, never count. Nor does a rank under a debugger.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from laststep_common import process_tree

SAMPLE_SECONDS = 1.0
STOPPED_SECONDS = 30.0
"""How long a signal such as SIGSTOP may stop a rank, as for a user's look at it."""
BLOCKED_SECONDS = 120.0
"""How long one uninterruptible sleep may last. The kernel reports a hung task after the same."""


class StuckRanks:
    """Samples the scheduling state of some processes, and times how long it stays the same."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._sampled = clock()
        self._unchanged: dict[int, tuple[tuple[str, int] | None, float]] = {}
        """The last sample of each process by pid, with the seconds for which it has held."""

    @property
    def stopped(self) -> tuple[int, ...]:
        """The pids of the processes that a signal has stopped for `STOPPED_SECONDS`."""
        return self._lasting("T", STOPPED_SECONDS)

    @property
    def blocked(self) -> tuple[int, ...]:
        """The pids of the processes that have slept uninterruptibly for `BLOCKED_SECONDS`."""
        return self._lasting("D", BLOCKED_SECONDS)

    def poll(self, pids: Sequence[int]) -> None:
        """Samples these processes if that is due, and forgets all others."""
        now = self._clock()
        if pids and now - self._sampled < SAMPLE_SECONDS:
            return
        # A longer gap means that the launcher was paused too.
        elapsed, self._sampled = min(now - self._sampled, 2 * SAMPLE_SECONDS), now
        before, self._unchanged = self._unchanged, {}
        for pid in pids:
            sample, (last, seconds) = process_tree.scheduling(pid), before.get(pid, (None, 0.0))
            self._unchanged[pid] = sample, seconds + elapsed if sample == last else 0.0

    def _lasting(self, state: str, least_seconds: float) -> tuple[int, ...]:
        return tuple(
            pid
            for pid, (sample, seconds) in self._unchanged.items()
            if sample and sample[0] == state and seconds >= least_seconds
        )
