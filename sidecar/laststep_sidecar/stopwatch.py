"""Measures how long a condition has lasted, for tasks that keep no timers."""


class Stopwatch:
    """Measures how long a value has stayed the same. A restarted sidecar starts again from zero."""

    def __init__(self) -> None:
        self._state: object = object()
        self._since = 0.0

    def read(self, state: object, now: float) -> float:
        """Returns the seconds since `state` last differed from that of the call before."""
        if state != self._state:
            self._state, self._since = state, now
        return now - self._since
