"""A script as written for Slurm: on SIGUSR1 it saves and exits, and it resumes by itself."""

import argparse
import hashlib
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--checkpoint", type=Path, required=True)
args = parser.parse_args()

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
samples = torch.randn(256, 16)
torch.manual_seed(rank)
layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))
# The option keeps DDP from regrouping gradients after its first step, which changes the rounding.
model = DistributedDataParallel(layers, find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)


def batch_at(step):
    """Returns this rank's batch, which depends only on the step, so the data needs no state."""
    epoch, index = divmod(step, 8)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(epoch))
    return samples[order.chunk(8)[index][rank::world_size]]


def save(step):
    """Writes the script's own checkpoint from rank 0, with every rank's generator."""
    generators = [None] * world_size
    dist.all_gather_object(generators, torch.get_rng_state())
    if rank == 0:
        draft = args.checkpoint.with_suffix(".tmp")
        draft.parent.mkdir(parents=True, exist_ok=True)
        torch.save([step, model.state_dict(), optimizer.state_dict(), generators], draft)
        draft.replace(args.checkpoint)
        print(f"saved step {step}")


def resume():
    """Loads the script's own checkpoint if there is one, and returns the step to start from."""
    if not args.checkpoint.exists():
        return 0
    step, weights, moments, generators = torch.load(args.checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    torch.set_rng_state(generators[rank])
    return step


signalled = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: signalled.set())

for step in range(resume(), args.steps):
    x = batch_at(step)
    optimizer.zero_grad()
    F.mse_loss(model(x), x[:, :1].sin()).backward()
    optimizer.step()
    anyone = torch.tensor(int(signalled.is_set()))
    dist.all_reduce(anyone)  # the signal reaches ranks at different moments
    if anyone:
        save(step + 1)
        dist.destroy_process_group()
        sys.exit(1)

if rank == 0:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"updates: {int(optimizer.state[layers[0].weight]['step'])}")
    print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")
dist.destroy_process_group()
