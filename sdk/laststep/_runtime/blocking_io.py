"""Runs the coroutines of `TrainingThread` in a real rank, where each wait blocks the thread."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from laststep._resume_check.recorder import ResumeCheck
from laststep._runtime.collective_timeouts import CollectiveTimeouts
from laststep._runtime.rank_io import Refusal, SaveRequest, Skip
from laststep._runtime.session import RankSession
from laststep._runtime.standalone import Standalone
from laststep._saving.checkpointer import Checkpointer
from laststep_common.protocol.messages import Save, SaveResult

log = logging.getLogger("laststep")

T = TypeVar("T")


class BlockingIO:
    """The `RankIO` of a real rank, which blocks the thread to wait and writes real files.

    `run` holds the session's lock, and each coroutine here releases it while it blocks. So the
    connection's thread can vote in a sync round even during a long save.
    """

    def __init__(
        self,
        session: RankSession,
        checkpointer: Checkpointer,
        check: ResumeCheck,
        timeouts: CollectiveTimeouts,
    ) -> None:
        self._session, self._checkpointer = session, checkpointer
        self._check, self._timeouts = check, timeouts
        self._standalone: Standalone | None = None

    def use_standalone(self, standalone: Standalone) -> None:
        """Sends all saves to `standalone`, for a script that runs outside a TrainingJob."""
        self._standalone = standalone

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine of `TrainingThread` to its end, and returns its result."""
        with self._session.lock:
            try:
                coroutine.send(None)
            except StopIteration as end:
                result: T = end.value
                return result
        raise AssertionError("the training thread has awaited something other than its RankIO")

    @contextlib.contextmanager
    def _unlocked(self) -> Iterator[None]:
        """Releases the session's lock within the block."""
        try:
            self._session.lock.release()
            yield
        finally:
            self._session.lock.acquire()

    @property
    def standalone(self) -> bool:
        """Whether the script runs outside a TrainingJob."""
        return self._standalone is not None

    @property
    def write_may_be_collective(self) -> bool:
        """Whether waiting for the background save may run a collective, such as a barrier.

        If so, all ranks must call `finish_write` at the same step.
        """
        return self._checkpointer.write_may_be_collective

    async def wait_until(self, condition: Callable[[], bool], *, for_round: bool) -> None:
        """Blocks until `condition` holds. A wait for a sync round is reported as a stall."""
        with self.stall() if for_round else contextlib.nullcontext():
            self._session.wait_until(condition)

    async def wait_while_connected(
        self, condition: Callable[[], bool], seconds: float = math.inf
    ) -> None:
        """Blocks until `condition` holds, the sidecar has disconnected, or the time is over."""
        self._session.wait_while_connected(condition, seconds)

    def monotonic(self) -> float:
        """Returns the time of the system's monotonic clock."""
        return time.monotonic()

    def send_status(self) -> None:
        """Has the rank's status sent to the sidecar now."""
        self._session.send_status()

    async def sleep(self, seconds: float) -> None:
        """Blocks for that many seconds."""
        with self._unlocked():
            time.sleep(seconds)

    async def warn(self, message: str) -> None:
        """Logs a warning to the logger `laststep`."""
        with self._unlocked():
            log.warning("%s", message)

    def stall(self) -> AbstractContextManager[None]:
        """Returns a context whose duration is reported as time lost to a save."""
        return self._session.time_breakdown.pause("stall")

    async def before_save(self, save: Save, request: SaveRequest | None) -> Refusal | None:
        """Checks the script's use of the library before a save, and returns any mistake found.

        The caller raises the mistake as `UsageError` only after the save, so that no step is lost.
        """
        with self._unlocked():
            return self._checkpointer.check_save(save, request)

    async def check_frequent_save(self, *, is_settled: bool) -> Skip | None:
        """Returns why the frequent save that is due has to be skipped, or `None` to make it."""
        with self._unlocked():
            return self._checkpointer.check_frequent_save(is_settled=is_settled)

    async def keep_boundary(self, blank: SaveResult) -> None:
        """Copies the state for a rescue of this step, whose result would be `blank`."""
        assert self._checkpointer.rescuer
        with self._unlocked():
            self._checkpointer.rescuer.keep_boundary(blank)

    async def start_write(self, blank: SaveResult) -> None:
        """Calls the state's `save`, which may go on writing in the background.

        `blank` is the `SaveResult` that identifies the save, with its outcome not filled in yet.
        """
        with self._unlocked():
            self._checkpointer.start_write(blank)

    def supersede_write(self) -> None:
        """Asks any save that is still being written to stop, as a more urgent one is waiting."""
        self._checkpointer.supersede_write()

    async def finish_write(self) -> BaseException | None:
        """Blocks until the latest write has ended, and returns what it raised, if anything."""
        with self._unlocked():
            return self._checkpointer.finish_write()

    async def write_standalone(self, save: Save, request: SaveRequest) -> None:
        """Writes the state to a temporary folder, if its metrics are the best so far."""
        assert self._standalone is not None
        with self._unlocked():
            self._standalone.save(save, request)

    async def after_save(self, save: Save) -> None:
        """Starts recording the steps after `save`, so that a resume from it can be checked.

        After the final save, it instead turns the timeouts of PyTorch's process groups back on.
        """
        with self._unlocked():
            self._check.saved(save)
            if save.end and not save.interrupts:
                self._timeouts.restore()
        self._session.rank.check_at(self._check.next_step)
