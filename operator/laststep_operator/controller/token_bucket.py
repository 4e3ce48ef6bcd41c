"""Limits a rate without blocking, so that the caller can do something else while it waits."""

import math


class TokenBucket:
    """A rate limiter that refills at `per_second`, holds up to `burst`, and can be overdrawn."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second = per_second
        self._burst_seconds = burst / per_second
        self._repaid_at = -math.inf

    def spend(self, now: float, amount: float = 1.0) -> None:
        """Takes `amount` tokens at the time `now`, even if the bucket holds fewer."""
        self._repaid_at = max(self._repaid_at, now) + amount / self._per_second

    def wait(self, now: float) -> float:
        """Returns the seconds until the bucket is no longer overdrawn, which is 0 if it is not."""
        return max(0.0, self._repaid_at - self._burst_seconds - now)
