"""A rank that is late to a collective, on gloo. NCCL takes the same calls, and has not been run."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from laststep._runtime.collective_timeouts import CollectiveTimeouts
from tests.pytorch.ranks import run_ranks

SHORT = timedelta(seconds=0.2)


def _be_late():
    dist.barrier()
    if dist.get_rank():
        time.sleep(3 * SHORT.total_seconds())


def _late_then_absent():
    group, store = dist.new_group(), dist.distributed_c10d._get_default_store()
    group._get_backend(torch.device("cpu"))._set_default_timeout(SHORT)
    store.set_timeout(SHORT)
    timeouts, total = CollectiveTimeouts(), torch.ones(1)
    timeouts.lift()
    timeouts.lift()  # as after the first step
    _be_late()
    dist.all_reduce(total, group=group)
    _be_late()
    if dist.get_rank():
        store.set("address", "late")
    address = store.get("address")

    timeouts.restore()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 200ms"):
            dist.all_reduce(torch.ones(1), group=group)
        with pytest.raises(RuntimeError, match=r"(?i)timeout"):
            store.get("absent")
    dist.barrier()
    return total.item(), address


def test_peers_wait_past_the_groups_timeout_until_it_is_restored():
    assert run_ranks(2, _late_then_absent) == [(2, b"late")] * 2
