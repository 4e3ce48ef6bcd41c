"""A small regression in FSDP2. Each rank saves its own shards, and any number of ranks resumes."""

import argparse
import hashlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import laststep.torch

GLOBAL_BATCH = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", [dist.get_world_size()])
torch.manual_seed(0)
samples = torch.randn(256, 16)
model = nn.Sequential(nn.Linear(16, 30), nn.Tanh(), nn.Linear(30, 1))
for module in model[0], model[2], model:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)


def endless(loader):
    """Yields the loader's batches, epoch after epoch."""
    while True:
        yield from loader


loader = laststep.torch.Loader(samples, batch_size=GLOBAL_BATCH // mesh.size(), shuffle=True)
job = laststep.join(laststep.torch.State(model=model, optimizer=optimizer, data=loader))
batches = endless(loader)
for _ in job.steps(args.steps):
    x = next(batches)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1].sin()).backward()
    optimizer.step()

with torch.no_grad():
    weights = torch.cat([weight.full_tensor().flatten() for weight in model.parameters()])
    loss = F.mse_loss(model(samples), samples[:, :1].sin())
if dist.get_rank() == 0:
    print(f"loss: {loss.item()}")
    print(f"updates: {int(next(iter(optimizer.state.values()))['step'])}")
    print(f"weights sha256: {hashlib.sha256(weights.numpy()).hexdigest()}")
dist.destroy_process_group()
