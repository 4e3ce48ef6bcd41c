"""Measures how long a condition has lasted, for tasks that poll it and cannot set a timer."""


class Stopwatch:
    """Measures how long a value has stayed the same. A restarted sidecar starts again from zero."""

    def __init__(self) -> None:
        self._state: object = object()
        self._since = 0.0

    def read(self, state: object, now: float) -> float:
        """Returns the seconds since `state` last changed, which is 0 if it has changed just now.

        `state` is any value that can be compared with the one that the previous call was given.
        """
        if state != self._state:
            self._state, self._since = state, now
        return now - self._since
