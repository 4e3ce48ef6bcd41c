"""What every duty of a sidecar works with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from laststep_sidecar.storage.repository import Repository
from laststep_sidecar.worker.state import Worker
from laststep_store.kv.interface import Store
from laststep_store.schema import keys
from laststep_store.schema.record_cache import RecordCache, Transaction
from laststep_store.schema.records import CheckpointState

Task = Callable[[], Awaitable[None]]
"""One pass at one job: it looks at the state, and takes the next step if there is one.

It is called again whenever anything changes, and at least once a second, but never twice at once.
It may be killed at any `await`. It uses no asyncio, so that a simulator can drive it too.
"""


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def time(self) -> float: ...


@dataclass(frozen=True)
class Context:
    job: keys.JobKey
    worker: Worker
    store: Store
    clock: Clock
    open_repository: Callable[[str], Repository]

    @property
    def records(self) -> RecordCache:
        return self.worker.records

    def amend(self, state: CheckpointState, **changes: Any) -> Transaction:
        """Call it before any `await`, while the mirror still shows this very ledger."""
        amended = replace(state, version=state.version + 1, **changes)
        return self.records.transaction(state.token).swap(keys.CHECKPOINT_STATE, amended)

    def is_current(self, state: CheckpointState) -> bool:
        """After an `await`: whether a decision made from this ledger still stands."""
        return self.records.checkpoint_state is state and self.worker.active is not None
