"""Tests that a sidecar notices when a restored store brings back an attempt that it has left."""

import pytest

from laststep_sidecar.worker.state import Identity, Worker
from laststep_store.kv.interface import Snapshot
from laststep_store.kv.memory import MemoryStore
from laststep_store.schema import keys
from laststep_store.schema.record_cache import RecordCache
from laststep_store.schema.records import Attempt


@pytest.mark.parametrize(("token", "rewound"), [("first", True), ("fresh", False)])
async def test_only_a_token_that_comes_back_reveals_a_restore(token, rewound):
    job, store = keys.JobKey("tests", "job"), MemoryStore()
    records = RecordCache(job)
    worker = Worker(Identity("pod", 0), records, lambda *_: None)
    for each, stage in [("first", "running"), ("ending", "ended"), (token, "running")]:
        await records.transaction().put(keys.ATTEMPT, Attempt("job", 1, each, stage)).commit(store)
        records.apply(Snapshot(await store.read(job.prefix)))
        worker.observe_records()
    # The operator reads only the reports that carry the token of the attempt in the store.
    assert (worker.rewound, worker.attempt.token) == (rewound, token)
