"""One watch over the whole store, shared out into a mirror for each job."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar
from weakref import WeakValueDictionary

from laststep_operator.controller.predicates import lane_for_report
from laststep_operator.controller.workqueue import Lane
from laststep_store.kv.etcd.usage import Usage
from laststep_store.kv.interface import Changes, Outage, Put, Snapshot, Store, Write
from laststep_store.schema import keys
from laststep_store.schema.keys import JobKey
from laststep_store.schema.record_cache import RecordCache, Transaction

log = logging.getLogger(__name__)

_ECHO_SECONDS = 5.0
_KEYS_PER_TURN = 500

_Value = TypeVar("_Value")


class RecordCaches:
    def __init__(
        self,
        store: Store,
        enqueue: Callable[[JobKey, Lane | None], None],
        enqueue_all: Callable[[], None],
        namespaces: Collection[str] = (),
    ) -> None:
        self._store = store
        self._enqueue = enqueue
        self._enqueue_all = enqueue_all
        self._namespaces = namespaces
        self._record_caches: dict[JobKey, RecordCache] = {}
        # The records of jobs at rest, as they came: cheap to hold, and to collect garbage around.
        self._archived: dict[JobKey, dict[str, bytes]] = {}
        self._echoes: WeakValueDictionary[JobKey, asyncio.Event] = WeakValueDictionary()
        self._reconnection = asyncio.Condition()
        self.connected = False
        self.epoch = 0
        """Rises with each new connection, after which the store may be another."""
        self.tried = asyncio.Event()
        """The mirrors are filled, or the store is known to be out."""
        self.usage = Usage()
        self.stopped: dict[str, str] = {}
        """Why each of these namespaces has no access to the store just now."""

    def of(self, key: JobKey) -> RecordCache:
        if (record_cache := self._record_caches.get(key)) is None:
            record_cache = RecordCache(key)
            if values := self._archived.pop(key, None):
                record_cache.apply(Snapshot(values))
                self._record_caches[key] = record_cache
        record_cache.connected = self.connected and key.namespace not in self.stopped
        return record_cache

    def serves(self, namespace: str) -> bool:
        return not self._namespaces or namespace in self._namespaces

    def stop(self, namespace: str, why: str) -> None:
        """Makes the store count as unreachable for this namespace's jobs."""
        self.stopped[namespace] = why
        self._enqueue_all()

    def resume(self, namespace: str) -> None:
        del self.stopped[namespace]
        self._enqueue_all()

    def archive(self, key: JobKey) -> None:
        """Its records are unlikely to be needed again."""
        if (record_cache := self._record_caches.get(key)) and _is_inactive(
            key, values := _values(record_cache)
        ):
            del self._record_caches[key]
            self._archived[key] = values

    def is_archived(self, key: JobKey) -> bool:
        return key not in self._record_caches

    def job_keys(self) -> set[JobKey]:
        return {*self._record_caches, *self._archived}

    async def run(self) -> None:
        async for update in self._store.watch(keys.ROOT):
            self.usage.apply(update)
            match update:
                case Changes(values):
                    for key, own in (await self._by_job(values)).items():
                        self._change(key, own)
                    continue
                case Snapshot(values):
                    await self._replace_all(await self._by_job(values))
                    if self.tried.is_set():
                        log.info("the store is back")
                    self.connected = True
                    self.epoch += 1
                case Outage(cause):
                    log.warning("the store is out: %s", cause)
                    self.connected = False
            self._enqueue_all()
            self.tried.set()
            for echo in self._echoes.values():
                echo.set()
            async with self._reconnection:
                self._reconnection.notify_all()

    async def commit(self, key: JobKey, transaction: Transaction) -> bool:
        """Also waits for the write to show, so that the next plan does not take it for lost."""
        before = self.of(key)
        stale = {
            name: before.raw.get(name)
            for write in transaction.writes
            for name in _changed_by(write, before)
        }
        if not await transaction.commit(self._store):
            return False

        def shows() -> bool:
            raw = self.of(key).raw
            return not self.connected or any(raw.get(name) != old for name, old in stale.items())

        echo = self._echoes.setdefault(key, asyncio.Event())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ECHO_SECONDS):
                while stale and not shows():
                    echo.clear()
                    await echo.wait()
        return True

    async def reconnected(self, epoch: int) -> None:
        async with self._reconnection:
            await self._reconnection.wait_for(lambda: self.epoch != epoch)

    def _change(self, key: JobKey, values: Mapping[str, bytes | None]) -> None:
        record_cache, reports = self.of(key), key.prefix + keys.REPORTS
        uids = [name.removeprefix(reports) for name in values if name.startswith(reports)]
        before = [record_cache.reports.get(uid) for uid in uids]
        self._apply(key, record_cache, Changes(values))
        for uid, old in zip(uids, before, strict=True):
            self._enqueue(key, lane_for_report(old, record_cache.reports.get(uid)))
        if len(uids) < len(values):
            self._enqueue(key, None)
        if echo := self._echoes.get(key):
            echo.set()

    async def _replace_all(self, by_job: Mapping[JobKey, dict[str, bytes]]) -> None:
        for key in self.job_keys() | by_job.keys():
            self._archived.pop(key, None)
            values = by_job.get(key, {})
            if key in self._record_caches or not _is_inactive(key, values):
                self._apply(key, self.of(key), Snapshot(values))
            elif values:
                self._archived[key] = values
            await asyncio.sleep(0)

    def _apply(self, key: JobKey, record_cache: RecordCache, update: Snapshot | Changes) -> None:
        record_cache.apply(update)
        self._record_caches[key] = record_cache
        if not record_cache.raw:
            del self._record_caches[key]

    async def _by_job(self, values: Mapping[str, _Value]) -> dict[JobKey, dict[str, _Value]]:
        by_job: dict[JobKey, dict[str, _Value]] = {}
        for count, (name, value) in enumerate(values.items(), 1):
            key = keys.job_of(name)
            # Another namespace's records are another operator's, and no orphans.
            if key and self.serves(key.namespace):
                by_job.setdefault(key, {})[name] = value
            if count % _KEYS_PER_TURN == 0:
                await asyncio.sleep(0)
        return by_job


def _values(record_cache: RecordCache) -> dict[str, bytes]:
    return {record_cache.prefix + name: value for name, value in record_cache.raw.items()}


def _is_inactive(key: JobKey, values: Mapping[str, bytes]) -> bool:
    """No attempt may write, and no worker is left to tidy up after."""
    live = tuple(key.prefix + name for name in (keys.TOKEN, keys.ALIVE, keys.REPORTS))
    return not any(name.startswith(live) for name in values)


def _changed_by(write: Write, record_cache: RecordCache) -> list[str]:
    name = write.key.removeprefix(record_cache.prefix)
    if isinstance(write, Put):
        return [] if record_cache.raw.get(name) == write.value else [name]
    if write.prefix:
        return [known for known in record_cache.raw if known.startswith(name)]
    return [name] if name in record_cache.raw else []
