"""Runs the slow end of a save on a thread, so that `save` can return a `Future` at once."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


def in_background(work: Callable[[], None]) -> Future[None]:
    """Runs `work` on a new thread, and returns its future."""
    pool = ThreadPoolExecutor(1, "laststep-orbax")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future
