"""Defines what `TrainingThread` needs from the world around it: waiting, and writing saves.

`blocking_io.BlockingIO` provides it in a real rank, and the simulator on its virtual clock.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from laststep_common.protocol.messages import Save, SaveResult


@dataclass(frozen=True)
class SaveRequest:
    """A save that the script has asked for with `job.save`."""

    metrics: dict[str, float] = field(default_factory=dict)
    only_if_best: bool = False
    names: frozenset[str] = frozenset()
    """The names of all metrics given, including those left out for being NaN or infinite."""

    def merged(self, later: SaveRequest) -> SaveRequest:
        """Combines this request with a `later` call of `job.save` in the same step, into one save.

        The later metrics win. The save is `only_if_best` only if both calls said so.
        """
        only_if_best = self.only_if_best and later.only_if_best
        return SaveRequest(self.metrics | later.metrics, only_if_best, self.names | later.names)


@dataclass(frozen=True)
class Refusal:
    """A misuse of the library that was found just before a save, and is not raised yet.

    It is raised as `UsageError` once the save has been made, so that no step is lost.
    """

    message: str
    concerns_best: bool = False
    """Whether the mistake keeps the save from being compared with the best, so that it is kept."""
    on_all_ranks: bool = False
    """Whether every rank finds the same mistake, so all can enter a collective before raising."""


@dataclass(frozen=True)
class Skip:
    """The decision not to make a frequent save that is due."""

    problem: str | None = None
    """The cause, for the job's status, unless it passes by itself."""


class RankIO(Protocol):
    """The interface through which a rank's training thread waits for the sidecar and saves.

    Other threads may change the rank's `SyncState` while a coroutine of this interface runs, and
    at no other time. The plain methods must therefore return at once.
    """

    @property
    def standalone(self) -> bool:
        """Whether the script runs outside a TrainingJob, where no sidecar commits its saves."""

    @property
    def write_may_be_collective(self) -> bool:
        """Whether waiting for the background save may run a collective, such as a barrier.

        If so, all ranks must call `finish_write` at the same step.
        """

    async def wait_until(self, condition: Callable[[], bool], *, for_round: bool) -> None:
        """Sends the rank's status, and waits until the sidecar's orders make `condition` true.

        There is no time limit. `for_round` says that the wait is for a sync round. Raises
        `UsageError` if the sidecar refuses the rank.
        """

    async def wait_while_connected(
        self, condition: Callable[[], bool], seconds: float = math.inf
    ) -> None:
        """Waits until the sidecar's orders make `condition` true, or the sidecar disconnects.

        It gives up after that many `seconds`.
        """

    def monotonic(self) -> float:
        """Returns the seconds since an arbitrary moment, for measuring durations."""

    def send_status(self) -> None:
        """Has the rank's status sent to the sidecar now."""

    async def sleep(self, seconds: float) -> None:
        """Waits for that many seconds."""

    async def warn(self, message: str) -> None:
        """Logs a warning for the script's author."""

    def stall(self) -> AbstractContextManager[None]:
        """Returns a context whose duration is reported as time that training lost to a save."""

    async def before_save(self, save: Save, request: SaveRequest | None) -> Refusal | None:
        """Checks the script's use of the library before a save, and returns any mistake found.

        `request` is the call of `job.save` that the save serves, if there is one.
        """

    async def check_frequent_save(self, *, is_settled: bool) -> Skip | None:
        """Returns why the frequent save that is due has to be skipped, or `None` to make it.

        All ranks call it at the same step. `is_settled` says that the sidecar is done with the last
        one. If the state's `save` may use a collective, all ranks get the same answer.
        """

    async def keep_boundary(self, blank: SaveResult) -> None:
        """Copies the state into `SyncState.rescue`, and sends its record to the rank's partner.

        `blank` is the result that a rescue of this step would have.
        """

    async def start_write(self, blank: SaveResult) -> None:
        """Calls the state's `save`, which may go on writing in the background.

        `blank` identifies the save, and has its outcome not filled in yet. When the write ends, the
        completed result must be passed to `SyncState.end_save`. Raises `SaveFailed` if a failure
        may have made this rank skip a collective that the others wait in.
        """

    def supersede_write(self) -> None:
        """Asks any save that is still being written to stop, as a more urgent one is waiting."""

    async def finish_write(self) -> BaseException | None:
        """Waits for the last write to end, and returns what it raised on this rank, if anything.

        Raises `SaveFailed` as `start_write` does.
        """

    async def write_standalone(self, save: Save, request: SaveRequest) -> None:
        """Writes a save outside a TrainingJob, if its metrics are the best so far."""

    async def after_save(self, save: Save) -> None:
        """Runs after each save, before the rank trains on or exits.

        A real rank uses it to start recording the steps by which a later resume is checked.
        """
