"""A live sidecar's `alive/` key stays in the store, whatever became of its earlier writes."""

import time
from types import SimpleNamespace

import pytest

from laststep_sidecar.worker.heartbeat import Heartbeat
from laststep_store.kv.interface import StoreUnavailable
from laststep_store.kv.memory import MemoryStore
from laststep_store.schema.keys import JobKey
from laststep_store.schema.record_cache import RecordCache


class SlowAtFirst(MemoryStore):
    """Lets its first transaction time out, and keeps that for the test to apply later."""

    late = None

    async def transact(self, guards, writes):
        if self.late is None:
            self.late = guards, writes
            raise StoreUnavailable("no answer")
        return await super().transact(guards, writes)


async def test_a_write_that_lands_late_leaves_the_key_on_the_lease_that_is_renewed():
    store, records = SlowAtFirst(), RecordCache(JobKey("team", "gpt"))
    worker = SimpleNamespace(identity=SimpleNamespace(pod_uid="pod"))
    heartbeat = Heartbeat(
        SimpleNamespace(store=store, records=records, worker=worker, clock=time), 1
    )
    with pytest.raises(StoreUnavailable):
        await heartbeat.keep_alive()
    await heartbeat.keep_alive()

    await store.transact(*store.late)
    for lease in store._leases.keys() - {heartbeat._lease}:
        store._lapse(lease)
    assert list(await store.read(records.prefix)) == [f"{records.prefix}alive/pod"]
