"""A job with FSDP2 resumes from its shards, and is exported as one model."""

import hashlib
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.storage.runs import laststep

WEIGHT_BYTES = 4 * 1024 * 1024


def test_a_sharded_model_resumes_from_its_own_shard_and_is_exported_whole(runs, bucket, tmp_path):
    run = runs(bucket, "--preempt-at", "1:1", script=Path(__file__).with_name("fsdp_trainer.py"))

    weights = {each["step"]: each["weight"] for each in run.journal("step")}
    _, replacement = run.journal("joined", rank=1)
    assert replacement["weight"] == weights[replacement["step"]]
    assert 0.5 <= replacement["fetched_bytes"] / WEIGHT_BYTES < 0.55

    assert laststep("export", bucket.url, tmp_path / "model.safetensors").exit_code == 0
    exported = load_file(tmp_path / "model.safetensors")["weight"]
    assert hashlib.sha256(exported.tobytes()).hexdigest() == weights[4]


@pytest.mark.slow
def test_after_an_edit_a_worker_fetches_its_own_shard_and_damage_costs_no_failure(runs, bucket):
    script = Path(__file__).with_name("fsdp_trainer.py")
    first = runs(bucket, script=script, checkpoint={"everySteps": 2})
    [shard] = [
        name for name in bucket.snapshot() if f"{bucket.folder(4)}/rank-00001/tensors-sh" in name
    ]
    bucket.flip(shard)

    run = runs(bucket, script=script, checkpoint={"everySteps": 99})

    assert f"{shard} does not match its checksum" in run.log
    for rank in (0, 1):
        [joined] = run.journal("joined", rank)
        assert (joined["step"], joined["weight"]) == (2, first.journal("step")[1]["weight"])
        assert 0.5 <= joined["fetched_bytes"] / WEIGHT_BYTES < 0.55
