"""Defines the training that both scripts share. Their arguments are FOLDER and MEBIBYTES."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.paced.journal import Journal

GPU_SECONDS = 0.1
TENSORS = 64


class Workload:
    """A DDP model with a large frozen state, whose steps sleep as if waiting for a GPU."""

    def __init__(self):
        self.folder, mebibytes = Path(sys.argv[1]), int(sys.argv[2])
        self.journal = Journal(self.folder)
        torch.set_num_threads(1)
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        network = torch.nn.Linear(64, 64)
        # Frozen, so that the state is large while a step leaves the cores free. It is neither
        # filled nor broadcast: that would time the script's set-up, and not the restart.
        floats = (mebibytes << 20) // 4 // TENSORS
        network.frozen = torch.nn.ParameterList(
            torch.nn.Parameter(torch.empty(floats), requires_grad=False) for _ in range(TENSORS)
        )
        self.model = DistributedDataParallel(network, init_sync=False)
        self.optimizer = torch.optim.AdamW([network.weight, network.bias])

    def train(self, step):
        time.sleep(GPU_SECONDS)
        self.optimizer.zero_grad()
        self.model(torch.randn(8, 64)).square().mean().backward()
        self.optimizer.step()
        self.journal.note("step", step=step + 1)
