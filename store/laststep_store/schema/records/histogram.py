"""x."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

SAVE_SECONDS_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 30, 60, 120, 300, 600)


ROUND_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


@dataclass(frozen=True)
class Histogram:
    counts: tuple[int, ...] = ()
    """Per bucket, not cumulative; the last is for all that is slower. Empty at first."""
    total: float = 0.0

    def observe(
        self, seconds: float, bounds: Sequence[float] = SAVE_SECONDS_BUCKETS
    ) -> "Histogram":
        counts = self.counts or (0,) * (len(bounds) + 1)
        bucket = bisect.bisect_left(bounds, seconds)
        counts = tuple(count + (index == bucket) for index, count in enumerate(counts))
        return Histogram(counts, self.total + seconds)
