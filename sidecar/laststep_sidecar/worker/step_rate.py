"""Measures how fast a worker's ranks step, and notices when they stop."""

from laststep_sidecar.stopwatch import Stopwatch

LEAST_STALL_SECONDS = 4.0
# While a member does not answer probes. Ranks send their step at least once a second.
LEAST_SUSPICIOUS_STALL_SECONDS = 1.5


class StepRate:
    """Keeps a moving average of the time per step, from the step counts that ranks report."""

    def __init__(self) -> None:
        self.step_seconds: float | None = None
        self._step: int | None = None
        self._stopwatch = Stopwatch()
        self._recent_seconds = self._recent_steps = 0.0

    def observe(self, step: int, now: float) -> None:
        """Records the worker's current step."""
        if self._step is not None and step > self._step:
            # Not a mean of ratios, which is too long when one step and two are seen by turns.
            seconds = self._stopwatch.read(self._step, now)
            self._recent_seconds = 0.8 * self._recent_seconds + seconds
            self._recent_steps = 0.8 * self._recent_steps + step - self._step
            self.step_seconds = self._recent_seconds / self._recent_steps
        self._step = step
        self._stopwatch.read(step, now)

    def stalled(self, now: float, *, is_member_silent: bool = False) -> bool:
        """Returns whether the ranks have yet to begin training, or their step is overdue."""
        if self._step is None:
            return True
        least = LEAST_SUSPICIOUS_STALL_SECONDS if is_member_silent else LEAST_STALL_SECONDS
        patience = max(least, 2 * (self.step_seconds or 0))
        return self._stopwatch.read(self._step, now) > patience
