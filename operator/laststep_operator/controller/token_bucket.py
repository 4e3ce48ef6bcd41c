"""A token bucket that never waits, so that its holder can do something else meanwhile."""

import math


class TokenBucket:
    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second = per_second
        self._burst_seconds = burst / per_second
        self._repaid_at = -math.inf

    def spend(self, now: float, amount: float = 1.0) -> None:
        self._repaid_at = max(self._repaid_at, now) + amount / self._per_second

    def wait(self, now: float) -> float:
        """How long until it is out of debt."""
        return max(0.0, self._repaid_at - self._burst_seconds - now)
