"""Tests that a sidecar notices when a restored store brings back an attempt that it has left."""

from types import SimpleNamespace

import pytest

from laststep_sidecar.worker.state import Identity, Worker
from laststep_store.schema.records import Attempt


@pytest.mark.parametrize(("token", "rewound"), [("first", True), ("fresh", False)])
def test_only_a_token_that_comes_back_reveals_a_restore(token, rewound):
    records = SimpleNamespace(attempt=None, rounds=None, checkpoint_state=None)
    worker = Worker(Identity("pod", 0), records, lambda *_: None)
    for each, stage in [("first", "running"), ("ending", "ended"), (token, "running")]:
        records.attempt = Attempt("job", 1, each, stage)
        worker.observe_records()
    # The operator reads only the reports that carry the token of the attempt in the store.
    assert (worker.rewound, worker.attempt.token) == (rewound, token)
