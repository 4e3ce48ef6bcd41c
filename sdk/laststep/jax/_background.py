"""Turns Orbax's blocking wait into the `Future` that a save returns."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


def in_background(work: Callable[[], None]) -> Future[None]:
    """Runs `work` on a new thread, and returns its future."""
    pool = ThreadPoolExecutor(1, "laststep-orbax")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future
