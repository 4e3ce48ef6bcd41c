"""A typed, local copy of one job's records, and the transactions that are built on it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import TypeAdapter

from laststep_store.kv.interface import (
    MAX_VALUE_BYTES,
    Changes,
    Delete,
    Outage,
    Put,
    Snapshot,
    Store,
    Update,
    Write,
)
from laststep_store.schema import keys
from laststep_store.schema.records import (
    Attempt,
    CheckpointState,
    Commit,
    Report,
    Request,
    Rounds,
    SaveMetrics,
    StepHistory,
    UploadAdvice,
    WatchdogState,
)

log = logging.getLogger(__name__)

Record = (
    Attempt
    | Rounds
    | CheckpointState
    | SaveMetrics
    | WatchdogState
    | Request
    | Report
    | Commit
    | StepHistory
    | UploadAdvice
)

_TYPES: dict[str, type[Record]] = {
    keys.ATTEMPT: Attempt,
    keys.ROUNDS: Rounds,
    keys.CHECKPOINT_STATE: CheckpointState,
    keys.UPLOADS: UploadAdvice,
    keys.SAVE_METRICS: SaveMetrics,
    keys.WATCHDOG_STATE: WatchdogState,
    keys.REQUESTS: Request,
    keys.REPORTS: Report,
    keys.COMMITS: Commit,
}
_ADAPTERS: dict[type[Record], TypeAdapter[Any]] = {
    kind: TypeAdapter(kind) for kind in (*_TYPES.values(), StepHistory)
}


def encode(record: Record) -> bytes:
    return _ADAPTERS[type(record)].dump_json(record, exclude_defaults=True)


def decode(kind: type[Record], value: bytes) -> Any:
    """Raises `ValueError` for what is garbled or too large."""
    if len(value) > MAX_VALUE_BYTES:
        raise ValueError(f"{len(value)} bytes, over the limit of {MAX_VALUE_BYTES}")
    return _ADAPTERS[kind].validate_json(value)


class RecordCache:
    """A record that cannot be read counts as absent, and can be overwritten."""

    def __init__(self, job: keys.JobKey) -> None:
        self.prefix = job.prefix
        self.connected = False
        self.raw: dict[str, bytes] = {}
        self.alive: set[str] = set()
        self.requests: dict[str, Request] = {}
        self.reports: dict[str, Report] = {}
        self.commits: dict[str, Commit] = {}
        self._single: dict[str, Any] = {}
        self._groups: dict[str, dict[str, Any]] = {
            keys.REQUESTS: self.requests,
            keys.REPORTS: self.reports,
            keys.COMMITS: self.commits,
        }

    def apply(self, update: Update) -> None:
        match update:
            case Outage():
                self.connected = False
            case Snapshot(values):
                self._change({self.prefix + name: None for name in self.raw} | dict(values))
                self.connected = True
            case Changes(values):
                self._change(values)

    def _change(self, values: Mapping[str, bytes | None]) -> None:
        for key, value in values.items():
            name = key.removeprefix(self.prefix)
            if value is None:
                self.raw.pop(name, None)
            elif self.raw.get(name) == value:
                continue
            else:
                self.raw[name] = value
            self._decode(name, value)

    def _decode(self, name: str, value: bytes | None) -> None:
        folder, _, member = name.partition("/")
        group = folder + "/"
        if group == keys.ALIVE:
            (self.alive.discard if value is None else self.alive.add)(member)
            return
        if group in self._groups:
            table, slot, kind = self._groups[group], member, _TYPES[group]
        elif name in _TYPES:
            table, slot, kind = self._single, name, _TYPES[name]
        else:
            return
        table.pop(slot, None)
        if value is not None:
            try:
                table[slot] = decode(kind, value)
            except ValueError as error:
                log.warning("ignoring the record %r: %.300s", self.prefix + name, error)

    @property
    def attempt(self) -> Attempt | None:
        return self._single.get(keys.ATTEMPT)

    @property
    def save_metrics(self) -> SaveMetrics:
        return self._single.get(keys.SAVE_METRICS) or SaveMetrics()

    @property
    def latest_rounds(self) -> Rounds | None:
        """Of whichever attempt wrote last."""
        return self._single.get(keys.ROUNDS)

    @property
    def rounds(self) -> Rounds | None:
        return self._of_attempt(self._single.get(keys.ROUNDS))  # type: ignore[no-any-return]

    @property
    def checkpoint_state(self) -> CheckpointState | None:
        return self._of_attempt(self._single.get(keys.CHECKPOINT_STATE))  # type: ignore[no-any-return]

    @property
    def watchdog_state(self) -> WatchdogState | None:
        return self._of_attempt(self._single.get(keys.WATCHDOG_STATE))  # type: ignore[no-any-return]

    @property
    def upload_advice(self) -> UploadAdvice | None:
        return self._of_attempt(self._single.get(keys.UPLOADS))  # type: ignore[no-any-return]

    def _of_attempt(self, record: Any) -> Any:
        attempt = self.attempt
        return record if record and attempt and record.token == attempt.token else None

    def member_reports(self) -> list[Report]:
        """By position. A worker that has said nothing about this attempt has an empty one."""
        if (attempt := self.attempt) is None:
            return []
        reports = map(self.reports.get, attempt.members)
        return [r if r and r.token == attempt.token else _SILENCE for r in reports]

    def history(self) -> list[Commit]:
        """Newest first."""
        return sorted(self.commits.values(), key=lambda commit: commit.sequence, reverse=True)

    def settled_history(self, checkpoint_state: CheckpointState) -> list[Commit]:
        """A commit is safe from a wiped store only once it is marked, and so settled."""
        unsettled = checkpoint_state.first_sequence + checkpoint_state.settled
        return [commit for commit in self.history() if commit.sequence < unsettled]

    def transaction(self, token: str | None = None) -> "Transaction":
        """Given a token, it holds only while that attempt may write history."""
        guards: dict[str, bytes | None] = {}
        if token is not None:
            guards[self.prefix + keys.TOKEN] = token.encode()
        return Transaction(self, guards)


_SILENCE = Report()


@dataclass
class Transaction:
    record_cache: RecordCache = field(repr=False, compare=False)
    guards: dict[str, bytes | None] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)

    def fork(self) -> "Transaction":
        """Another transaction with the same guards, and no writes yet."""
        return Transaction(self.record_cache, dict(self.guards))

    def absent(self, name: str) -> Self:
        self.guards[self.record_cache.prefix + name] = None
        return self

    def unchanged(self, name: str) -> Self:
        """Hold only if the record is still what the mirror shows now."""
        self.guards[self.record_cache.prefix + name] = self.record_cache.raw.get(name)
        return self

    def put(self, name: str, value: Record | bytes, lease: int | None = None) -> Self:
        data = value if isinstance(value, bytes) else encode(value)
        self.writes.append(Put(self.record_cache.prefix + name, data, lease))
        return self

    def swap(self, name: str, value: Record) -> Self:
        return self.unchanged(name).put(name, value)

    def delete(self, name: str, *, prefix: bool = False) -> Self:
        self.writes.append(Delete(self.record_cache.prefix + name, prefix))
        return self

    async def commit(self, store: Store) -> bool:
        return await store.transact(self.guards, self.writes)
