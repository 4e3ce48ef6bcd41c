"""A loop that keeps its own checkpoint code, and lets laststep say when and where to save."""

import argparse
import hashlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from checkpointing import Checkpointer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import laststep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
samples = torch.randn(256, 16)
torch.manual_seed(rank)
layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))
model = DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
checkpointer = Checkpointer(model=model, optimizer=optimizer)


def batch_at(step):
    """Returns this rank's batch, which depends only on the step, so the data needs no state."""
    epoch, index = divmod(step, 8)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(epoch))
    return samples[order.chunk(8)[index][rank::world_size]]


class State:
    """Connects laststep to the project's checkpoint code, through `save` and `load`."""

    def save(self, checkpoint):
        return checkpointer.save(checkpoint.directory)

    def load(self, checkpoint):
        checkpointer.load(checkpoint.directory)


for step in laststep.join(State()).steps(args.steps):
    x = batch_at(step)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1].sin()).backward()
    optimizer.step()
    checkpointer.maybe_finalize()

if rank == 0:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"updates: {int(optimizer.state[layers[0].weight]['step'])}")
    print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")
dist.destroy_process_group()
