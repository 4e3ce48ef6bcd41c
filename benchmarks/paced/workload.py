"""Defines the training that the PyTorch scripts share. Their arguments are FOLDER and MEBIBYTES."""

import os
import sys
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.paced.journal import Journal
from benchmarks.paced.shape import WORKERS, Shape

TENSORS = 64


class Workload:
    """A model with a large frozen state, whose steps sleep as if waiting for a GPU.

    Each rank draws its own batches, so the weights depend on every rank's generator.
    """

    def __init__(self, distributed=True):
        self.folder, mebibytes = Path(sys.argv[1]), int(sys.argv[2])
        self.journal, self.shape = Journal(self.folder), Shape.from_environment()
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.network = network = torch.nn.Linear(64, 64)
        # Frozen, so that the state is large while a step leaves the cores free. It is neither
        # filled nor broadcast: that would time the script's set-up, and not the restart.
        network.frozen = torch.nn.Module()
        for index in range(TENSORS):
            tensor = torch.empty((mebibytes << 20) // 4 // TENSORS)
            network.frozen.register_parameter(str(index), torch.nn.Parameter(tensor, False))
        self.model = self._distribute(network) if distributed else network
        self._trained = [network.weight, network.bias]
        self.optimizer = torch.optim.AdamW(self._trained)
        torch.manual_seed(1 + int(os.environ["RANK"]))

    def _distribute(self, network):
        dist.init_process_group("gloo")
        if self.shape.layout == "ddp":
            return DistributedDataParallel(network, init_sync=False)
        from torch.distributed.fsdp import fully_shard

        if self.shape.layout == "hsdp":
            sizes, names = (WORKERS, self.shape.ranks_per_worker), ("replicate", "shard")
        else:
            sizes, names = (WORKERS,), ("shard",)
        mesh = dist.device_mesh.init_device_mesh("cpu", sizes, mesh_dim_names=names)
        fully_shard(network.frozen, mesh=mesh)  # A unit of its own, which no step gathers.
        return fully_shard(network, mesh=mesh)

    def train(self, step):
        self.update()
        self.journal.note("step", step=step + 1, weights=self.checksum())

    def update(self):
        self.optimizer.zero_grad()
        time.sleep(self.shape.step_seconds)
        inputs, targets = torch.randn(2, 8, 64)
        (self.model(inputs) - targets).square().mean().backward()
        self.optimizer.step()

    def checksum(self):
        """Returns a checksum of this rank's part of the trained weights."""
        parts = (each.detach() for each in self._trained)
        local = (each if self.shape.layout == "ddp" else each.to_local() for each in parts)
        return zlib.crc32(b"".join(each.numpy().tobytes() for each in local))
