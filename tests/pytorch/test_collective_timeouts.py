"""A rank that is late to a collective, on gloo. NCCL takes the same call, and has not been run."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from laststep.collective_timeouts import CollectiveTimeouts
from tests.pytorch.ranks import run_ranks

SHORT = timedelta(seconds=0.2)


def _late_then_absent():
    group = dist.new_group()
    group._get_backend(torch.device("cpu"))._set_default_timeout(SHORT)
    timeouts, total = CollectiveTimeouts(), torch.ones(1)
    timeouts.lift()
    timeouts.lift()  # as after the first step
    dist.barrier()
    if dist.get_rank():
        time.sleep(5 * SHORT.total_seconds())
    dist.all_reduce(total, group=group)

    timeouts.restore()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 200ms"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()
    return total.item()


def test_peers_wait_past_the_groups_timeout_until_it_is_restored():
    assert run_ranks(2, _late_then_absent) == [2, 2]
