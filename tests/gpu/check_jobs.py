"""Checks whole jobs under DDP and FSDP2, with forked ranks, and what PyTorch's groups tell us."""

import pickle
import re

import pytest
import torch
from torch import distributed

from laststep._runtime import collective_timeouts
from tests.gpu.devices import backend_of, gpu_count
from tests.gpu.jobs import assert_resumes_exactly, digests, train
from tests.gpu.ranks import run_ranks


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_job_on_all_gpus_resumes_exactly(device, wrapper, tmp_path):
    ranks = gpu_count() if device == "cuda" else 2

    assert_resumes_exactly(tmp_path, device, wrapper, ranks)


@pytest.mark.needs(gpus=2)
def test_the_survivor_of_a_crash_in_mid_step_saves_the_last_step(device, tmp_path):
    rescue = {"rescue": "Always", "frequentSavePercent": 0}
    calm = train(tmp_path / "calm", device, "ddp", 2, rescue)

    run = train(tmp_path, device, "ddp", 2, rescue, env={"SIGKILL_AT": 13})

    assert (run.counts[0], run.printed(r"rank 0 begins at step (\d+)")) == (2, ["0", "13"])
    assert digests(run) == digests(calm)


@pytest.mark.needs(gpus=2)
def test_a_stopped_rank_is_named_and_the_others_dump_their_flight_recorders(device, tmp_path):
    run = train(tmp_path, device, "ddp", 2, env={"SIGSTOP_AT": 7})

    assert run.counts[0] == 2
    assert "SIGSTOP has stopped rank 1" in re.sub(r"\s+", " ", run.output)
    (dump,) = run.directory.glob(f"laststep.flight-recorder.*/{backend_of(device)}_rank_0")
    unfinished = [
        each for each in pickle.loads(dump.read_bytes())["entries"] if not each["retired"]
    ]
    assert unfinished[-1]["profiling_name"].endswith("all_reduce")


def timeouts_before_during_and_after(device):
    distributed.all_reduce(torch.ones(1, device=device))
    options = distributed.group.WORLD._get_backend(device).options
    timeouts, seen = collective_timeouts.CollectiveTimeouts(), [options._timeout]
    for change in (timeouts.lift, timeouts.restore):
        change()
        seen.append(options._timeout)
    return seen


def test_the_timeout_of_collectives_is_lifted_and_put_back(device):
    ((before, during, after),) = run_ranks(device, 1, timeouts_before_during_and_after)

    assert (during, after) == (collective_timeouts.LIFTED, before)
