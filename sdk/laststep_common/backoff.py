"""Computes the pause before the next try of something that keeps failing."""

_MAX_DOUBLINGS = 32  # More would change no result, and could overflow a float.


def backoff_seconds(failures: int, first: float, longest: float) -> float:
    """Returns 0 for no failure, `first` after one, and twice as much after each further one.

    `failures` counts the failures in a row. The result is at most `longest`.
    """
    if failures < 1:
        return 0.0
    return min(first * 2.0 ** min(failures - 1, _MAX_DOUBLINGS), longest)
