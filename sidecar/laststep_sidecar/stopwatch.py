"""Measures how long a condition has lasted, for tasks that keep no timers."""


class Stopwatch:
    """Measures how long a value has stayed the same. A restarted sidecar starts again from zero."""

    def __init__(self) -> None:
        self._state: object = object()
        self._since = 0.0

    def read(self, state: object, now: float) -> float:
        """Returns for how many seconds the calls of this method have had the same `state`."""
        if state != self._state:
            self._state, self._since = state, now
        return now - self._since
