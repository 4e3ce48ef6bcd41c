"""Makes the final checkpoint of a script that runs to its end without having finished the job."""

from __future__ import annotations

import importlib
import logging
import os
import threading
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING

from laststep._loop import bytecode, frames
from laststep._loop.steps import exit_on_error
from laststep.errors import UsageError

if TYPE_CHECKING:
    from laststep.job import Job

log = logging.getLogger("laststep")


class ExitHook:
    """Calls `job.finish()` when the interpreter exits, if the script has ended without doing so.

    It acts only if no exception can have ended the loop, since the job would then count as complete
    with its training cut short. Otherwise it keeps the rank alive for a rescue.
    """

    def __init__(self, job: Job, joined_from: FrameType) -> None:
        callers = list(frames.stack(joined_from))
        self._job, self._pid = job, os.getpid()
        self._script = callers[-1]
        self._positions = [frames.position(each) for each in callers]
        self._has_trained = False
        # Hooks run last to first, and the one that this import adds shuts down all thread pools.
        importlib.import_module("concurrent.futures.thread")
        # Unlike `atexit`, this runs while threads can still be started, which a save needs.
        threading._register_atexit(self._run)  # type: ignore[attr-defined]

    def trains_at(self, positions: Iterable[frames.Position]) -> None:
        """Records that training has begun, and the loop's call stack, `positions`.

        At the exit, that code is checked for handlers that could have hidden an exception. Raises
        `UsageError` now if the script would leave by `sys.exit` without calling `job.finish()`.
        """
        self._has_trained = True
        self._positions += (loop := list(positions))
        if self._job._looped or self._job._rank.orders.directory is None:
            return
        if not bytecode.exits_after(loop):
            return
        sources = [*frames.script_sources(), *(frames.source_of(p.code) for p in self._positions)]
        if not any(word in each for each in sources for word in (".finish", ".stop(")):
            raise UsageError(
                "the script exits without job.finish(), so the steps since its last checkpoint "
                "would be lost: call job.finish() right after the loop"
            )

    def _run(self) -> None:
        """Warns and calls `job.finish()`, if the script has ended cleanly without calling it."""
        job = self._job
        if os.getpid() != self._pid or job.done or job._ended_by is not None:
            return
        if self._ended_cleanly():
            log.warning(
                "The script ended without job.finish(), so the final checkpoint holds the state as "
                "the script left it, with any changes made after the loop. Call job.finish() "
                "right after the loop."
            )
            with exit_on_error():
                job.finish()
        elif rescuer := job._checkpointer.rescuer:
            rescuer.wait_before_exit()

    def _ended_cleanly(self) -> bool:
        """Returns whether the main script has trained and then run to its end with no exception."""
        if self._script.f_globals.get("__name__") != "__main__":
            return False
        if not bytecode.has_returned(self._script) or bytecode.may_swallow_exception(
            self._positions
        ):
            return False
        source = "".join(frames.source_of(each.code) for each in self._positions)
        if "job.finish(" in source:  # it was not forgotten, so the script took another way out
            return False
        # An attempt that resumes after the last step has nothing left to train.
        shows_loop = ".advance(" in source or ".steps(" in source
        return self._has_trained or (self._job.checkpoint is not None and shows_loop)
