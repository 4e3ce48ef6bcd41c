"""Lets code that holds no `Job`, such as a data loader, ask about the job of this process."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from laststep._loop import start

_job: Callable[[], Any] = lambda: None  # noqa: E731
_waiting: list[weakref.WeakMethod[Callable[[], None]]] = []


def after_join(method: Callable[[], None]) -> None:
    """Registers `method` to be called once, at the end of the running `laststep.join`.

    By then the checkpoint has been loaded. Only a weak reference to the method is kept.
    """
    _waiting.append(weakref.WeakMethod(method))


def joined(job: Any) -> None:
    """Registers `job` as this process's job, and runs the callbacks that wait for `join`."""
    global _job
    _job = weakref.ref(job)
    while _waiting:
        if method := _waiting.pop(0)():
            method()
    start.joined(job)


def step() -> int | None:
    """Returns the count of completed steps, or None if there is no job."""
    job = _job()
    return None if job is None else int(job.step)


def is_done() -> bool:
    """Returns whether the job's loop has ended, in this attempt or in the one that it resumed."""
    return bool(getattr(_job(), "done", False))


def state() -> Any:
    """Returns what the script gave to `join`, or None if there is no job."""
    return getattr(_job(), "_state", None)


def counts_its_own_steps() -> bool:
    """Returns whether the script has called `job.steps()`."""
    return bool(getattr(_job(), "_looped", False))


def is_in_an_iteration() -> bool:
    """Returns whether `job.steps()` has yielded a step that is still under way."""
    loop = job._loop() if (job := _job()) else None
    return bool(loop and loop.in_iteration)


def is_counting_a_step() -> bool:
    """Returns whether `job.advance()` is on the call stack, as during a save between two steps."""
    job = _job()
    frame: FrameType | None = sys._getframe()
    while job is not None and frame is not None:
        if frame.f_code is type(job).advance.__code__:
            return True
        frame = frame.f_back
    return False
