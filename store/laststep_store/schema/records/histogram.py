"""Defines the histogram in which records keep the durations of saves and of sync rounds."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

SAVE_SECONDS_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 30, 60, 120, 300, 600)


ROUND_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


@dataclass(frozen=True)
class Histogram:
    """An immutable histogram of durations, which the operator exports to Prometheus."""

    counts: tuple[int, ...] = ()
    """The count in each bucket, not cumulative, with one more for overflow. It starts empty."""
    total: float = 0.0
    """The sum of all observed durations, in seconds."""

    def observe(
        self, seconds: float, bounds: Sequence[float] = SAVE_SECONDS_BUCKETS
    ) -> "Histogram":
        """Returns a copy with one more duration in it. `bounds` are the buckets' upper limits."""
        counts = self.counts or (0,) * (len(bounds) + 1)
        bucket = bisect.bisect_left(bounds, seconds)
        counts = tuple(count + (index == bucket) for index, count in enumerate(counts))
        return Histogram(counts, self.total + seconds)
