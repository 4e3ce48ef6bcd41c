"""A job with FSDP2 resumes from its shards, and is exported as one model."""

import hashlib
from pathlib import Path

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
