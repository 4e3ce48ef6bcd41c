"""A small DDP regression. The manifests beside it differ only in how they launch it."""

import argparse
import hashlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import laststep.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
samples = torch.randn(256, 16)
torch.manual_seed(dist.get_rank())  # dropout differs from rank to rank
layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))
model = DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)


def endless(loader):
    """Yields the loader's batches, epoch after epoch."""
    while True:
        yield from loader


loader = laststep.torch.Loader(samples, batch_size=8, shuffle=True)
job = laststep.join(laststep.torch.State(model=model, optimizer=optimizer, data=loader))
batches = endless(loader)
for _ in job.steps(args.steps):
    x = next(batches)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1].sin()).backward()
    optimizer.step()

if dist.get_rank() == 0:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"updates: {int(optimizer.state[layers[0].weight]['step'])}")
    print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")
dist.destroy_process_group()
