"""Waits for a condition by polling, so that tests need no fixed sleeps."""

import inspect
import time


def until(condition, timeout=60, what=None):
    """Polls `condition` until it returns a true value, and returns that value.

    A failed assertion or a missing key or index inside it means "not yet", so it can reach
    straight into a status that is still being filled in. The failure shows the last outcome.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.02
    while True:
        error = None
        try:
            if value := condition():
                return value
        except (AssertionError, LookupError) as caught:
            error = caught
        if time.monotonic() >= deadline:
            last = f"raised {error!r}" if error else f"returned {value!r}"
            what = what or inspect.getsource(condition).strip()
            raise TimeoutError(f"waited {timeout} s for {what}; the last check {last}") from error
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
