"""Small training runs whose state has each kind of part that a rescue must get right."""

import hashlib
import random

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import laststep.torch


class Network(nn.Module):
    """Has dropout, running statistics, a frozen layer, and attributes that training changes."""

    def __init__(self, width=16):
        super().__init__()
        self.frozen = nn.Linear(8, width).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.3))
        self.head = nn.Linear(width, 2)
        self.register_buffer("scale", torch.ones(2), persistent=False)
        self.temperature, self.seen = 1.0, []

    def forward(self, inputs):
        return self.head(self.body(self.frozen(inputs))) * self.scale / self.temperature


class Training:
    """Trains a `Network` under `ddp`, `hsdp` or `fsdp`. `at(point)` is called within each step."""

    def __init__(self, layout, at=lambda point: None, width=16, **items):
        torch.manual_seed(0)
        self.at, self.network = at, Network(width)
        if layout == "ddp":
            self.model = DistributedDataParallel(self.network)
        else:
            size = dist.get_world_size()
            shape = (size // 2, 2) if layout == "hsdp" else (1, size)
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
            self.model = fully_shard(self.network, mesh=mesh)
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)
        data = torch.randn(40 * dist.get_world_size(), 8)
        self.loader = laststep.torch.Loader(data, batch_size=4, shuffle=True)
        self.progress = {"loss": 0.0}
        for seed in torch.manual_seed, random.seed, numpy.random.seed:
            seed(dist.get_rank() + 1)
        self.state = laststep.torch.State(
            model=self.model,
            optimizer=self.optimizer,
            scheduler=self.scheduler,
            data=self.loader,
            progress=self.progress,
            **items,
        )

    def batches(self):
        while True:
            yield from self.loader

    def step(self, batch):
        self.optimizer.zero_grad()
        outputs = self.model(batch + random.random() + numpy.random.rand())
        self.at("forward")
        outputs.register_hook(lambda _: self.at("backward"))
        loss = (outputs - batch[:, :2]).square().mean()
        loss.backward()
        self.at("reduced")
        self.optimizer.step()
        self.at("updated")
        self.scheduler.step()
        # Only this rank knows either, and both come after the update.
        self.progress["loss"] += loss.item() + random.random()

    def digest(self):
        """Returns a checksum of this rank's weights, buffers and running loss."""
        found = hashlib.sha256(repr(self.progress).encode())
        for value in self.network.state_dict().values():
            found.update(getattr(value, "to_local", value.detach)().numpy().tobytes())
        return found.hexdigest()
