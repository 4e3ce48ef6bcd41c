"""Runs a whole DDP job on gloo, one of whose ranks is stopped in the middle of a step."""

import pickle
import re

import pytest

from tests.support.local import laststep, manifest

SCRIPT = """
import os, signal
import torch, torch.distributed as dist
import laststep, laststep.torch

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
job = laststep.join(laststep.torch.State(model=model))
for step in job.steps(10):
    if (step, job.rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (5, 1, "0"):
        os.kill(os.getpid(), signal.SIGSTOP)
    model(torch.ones(4)).sum().backward()
"""


@pytest.mark.slow
def test_a_stopped_rank_is_named_and_restarted_with_no_timeout_set(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = laststep("run", manifest(tmp_path, [script], workers=2), "--dir", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    said = re.sub(r"\s+", " ", done.stdout)
    assert "a signal such as SIGSTOP has stopped rank 1; rank 1 is in worker 1" in said
    (dump,) = tmp_path.glob("out/**/laststep.flight-recorder.000001-*/*")
    last = pickle.loads(dump.read_bytes())["entries"][-1]
    assert (dump.name, last["profiling_name"]) == ("gloo_rank_0", "gloo:all_reduce")
    assert not last["retired"]
