"""Defines what a sidecar's task is, and what every task works with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from laststep_sidecar.storage.repository import Repository
from laststep_sidecar.storage.tiers.pod import PodTiers
from laststep_sidecar.worker.state import Worker
from laststep_store.kv.interface import Store
from laststep_store.schema import keys
from laststep_store.schema.record_cache import RecordCache, Transaction
from laststep_store.schema.records import CheckpointState

Task = Callable[[], Awaitable[None]]
"""A coroutine function that reads the sidecar's state, and does the next piece of its work.

Like a Kubernetes reconciler, it is called again whenever anything changes, and at least once a
second, but never twice at once. It may be killed at any `await`. It uses no asyncio, so that a
simulator can drive it too.
"""


class Clock(Protocol):
    """Tells the time. The `time` module is such a clock, and the simulator has another."""

    def monotonic(self) -> float:
        """Returns the seconds since an arbitrary moment, for measuring durations."""

    def time(self) -> float:
        """Returns the seconds since the Unix epoch."""


@dataclass(frozen=True)
class Context:
    """Bundles what a sidecar's tasks share: the worker's state, the store, a clock and storage."""

    job: keys.JobKey
    worker: Worker
    store: Store
    clock: Clock
    open_repository: Callable[[str], Repository]
    """Returns the `Repository` for a checkpoint path."""
    tiers: PodTiers

    def storage(self) -> Repository:
        """Returns the repository at the job's `checkpoint.path`, or raises `OSError`."""
        # After a loss of the store, an operator of an earlier release leaves the path out.
        if not (self.worker.attempt and self.worker.attempt.policy.path):
            raise OSError("the checkpoint path is not known until the next attempt begins")
        return self.open_repository(self.worker.attempt.policy.path)

    @property
    def records(self) -> RecordCache:
        """Returns the local cache of the job's records in the store."""
        return self.worker.records

    def amend(self, state: CheckpointState, **changes: Any) -> Transaction:
        """Returns a transaction that stores `state` with the fields in `changes` replaced.

        `state` must be the `CheckpointState` that is in the cache now, because the transaction is a
        compare-and-swap against that. After an `await`, check this with `is_current` first.
        """
        amended = replace(state, version=state.version + 1, **changes)
        return self.records.transaction(state.token).swap(keys.CHECKPOINT_STATE, amended)

    def is_current(self, state: CheckpointState) -> bool:
        """Returns whether `state` is still the cached `CheckpointState`, and the cache is usable.

        A task calls this after an `await`, during which the record or the attempt may have changed.
        """
        return self.records.checkpoint_state is state and self.worker.active is not None
