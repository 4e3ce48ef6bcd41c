"""Tracks a pod's frequent saves, and decides which of them it keeps. It does no I/O.

While their attempt runs, their shards are in no report and are never uploaded. After it, they are
listed like any other, and the next attempt inherits the newest save that is whole.
"""

import statistics
from collections.abc import Collection, Sequence

from laststep_common.protocol.messages import FrequentStatus
from laststep_sidecar.observable import Observable, OnChange
from laststep_sidecar.storage.shards import Shard, ShardKey
from laststep_store.schema.records import CheckpointState, FrequentReport

MAX_KEPT = 3
"""The most shards of one worker's frequent saves that a pod holds, at one save in every step."""
COPY_SAMPLES = 3


class FrequentProgress(Observable):
    """Holds how far a sidecar has come with its attempt's frequent saves."""

    def __init__(self, on_change: OnChange) -> None:
        super().__init__(on_change)
        self.settled_step = 0
        """The step of the last save that has been copied to a peer, or given up."""
        self._copied_step: int | None = None
        self._copy_seconds: tuple[float, ...] = ()
        self._problem: str | None = None

    def copied(self, step: int, seconds: float) -> None:
        """Records that a peer has the save at `step`, so many seconds after its start."""
        self.settled_step = self._copied_step = step
        self._copy_seconds, self._problem = (*self._copy_seconds, seconds)[-COPY_SAMPLES:], None

    def given_up(self, step: int, problem: str | None) -> None:
        """Records that the saves up to `step` get no copy. `problem` is a cause that may last."""
        self.settled_step, self._problem = step, problem or self._problem

    def report(self, statuses: Sequence[FrequentStatus]) -> FrequentReport:
        """Returns the worker's report, given the status of each of its ranks."""
        costs = [each.cost_seconds for each in statuses if each.cost_seconds is not None]
        return FrequentReport(
            step=self._copied_step,
            cost_seconds=max(costs, default=None),
            copy_seconds=statistics.median_low(self._copy_seconds or [0.0]),
            problem=self._problem,
        )


def surplus(
    shards: Collection[Shard], protected_step: int, state: CheckpointState | None
) -> list[ShardKey]:
    """Returns those `shards` of the running attempt's frequent saves that newer saves replace.

    `protected_step` is the step of the newest frequent save that the ranks know to be protected.
    """
    regular = [each.save.step for each in (state.outcomes if state else ()) if each.kept]
    regular += [state.protected.save.step] if state and state.protected else []
    oldest = max(protected_step, max(regular, default=0) + 1)

    def newer(shard: Shard) -> int:
        return sum(other.writer == shard.writer and other.age > shard.age for other in shards)

    return [s.key for s in shards if s.result.save.step < oldest or newer(s) >= MAX_KEPT]
