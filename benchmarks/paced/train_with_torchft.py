"""Trains the paced workload as one of torchft's replica groups, which has one rank.

A third argument gives the number of spare groups.
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torchft
from torch.distributed import TCPStore
from torchft.manager import WorldSizeMode

from benchmarks.paced.shape import WORKERS
from benchmarks.paced.workload import Workload

TIMEOUT = timedelta(seconds=5)


class DistributedDataParallel(torchft.DistributedDataParallel):
    """Mends torchft 0.2.0's hook, which fails an assertion after an all-reduce that has failed."""

    @staticmethod
    def _comm_hook(
        state: torchft.Manager, bucket: torch.distributed.GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        state.allreduce(bucket.buffer()).wait()
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done


# Built before the manager, whose heartbeats make the other groups wait for this one.
work, spares = Workload(distributed=False), int(sys.argv[3])
network, optimizer = work.network, work.optimizer


def state():
    return {"model": network.state_dict(), "optimizer": optimizer.state_dict()}


def load(saved):
    network.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
manager = torchft.Manager(
    torchft.ProcessGroupGloo(TIMEOUT),
    load,
    state,
    min_replica_size=WORKERS if spares else 1,
    world_size_mode=WorldSizeMode.FIXED_WITH_SPARES if spares else WorldSizeMode.DYNAMIC,
    timeout=TIMEOUT,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    hostname="127.0.0.1",
    replica_id=f"group{os.environ['RANK']}",
    init_sync=False,
)
work.model = DistributedDataParallel(manager, network, init_sync=False)
work.optimizer = torchft.Optimizer(manager, optimizer)
quorum = attempt = None
while True:
    before = manager.current_step()
    work.update()
    if manager.errored() or manager.current_step() == before:
        if manager.is_participating():
            work.journal.note("discarded")
        continue
    # No process restarts, so each new quorum stands for an attempt.
    if quorum != manager._quorum_id:
        quorum, attempt = manager._quorum_id, time.time_ns()
    facts = {"attempt": attempt, "batches": manager.num_participants(), "weights": work.checksum()}
    work.journal.note("step", step=manager.current_step(), **facts)
