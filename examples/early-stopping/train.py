"""Trains with DDP until rank 0's validation decides to stop, and keeps the best weights."""

import hashlib
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import laststep.torch

EPOCHS, PATIENCE = 100, 3

dist.init_process_group("gloo")
torch.manual_seed(0)
x = torch.randn(512, 16)
samples = torch.cat([x, x[:, :1].sin() + torch.randn(512, 1) / 2], dim=1)
training, validation = samples.chunk(2)
torch.manual_seed(dist.get_rank())
layers = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
model = DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)


def loss_of(module, batch):
    return F.mse_loss(module(batch[:, :-1]), batch[:, -1:])


@torch.no_grad()
def validate():
    """Returns the loss on the validation data."""
    loss = loss_of(layers.eval(), validation).item()  # not through DDP, which may communicate
    layers.train()
    return loss


loader = laststep.torch.Loader(training, batch_size=8, shuffle=True)
progress = {"best": math.inf, "bad_epochs": 0}
state = laststep.torch.State(model=model, optimizer=optimizer, data=loader, progress=progress)
job = laststep.join(state, best=("val_loss", "min"))

while not job.done and loader.epoch < EPOCHS:
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        if not job.advance():
            break
    else:
        metrics = {}
        if job.rank == 0:
            metrics["val_loss"] = loss = validate()
            progress["bad_epochs"] = 0 if loss < progress["best"] else progress["bad_epochs"] + 1
            progress["best"] = min(loss, progress["best"])
            print(f"step {job.step}: val_loss {loss}, bad epochs {progress['bad_epochs']}")
            if progress["bad_epochs"] >= PATIENCE:
                job.stop(f"no better for {PATIENCE} epochs")
        job.save(metrics, only_if_best=True)
job.finish()

print(f"rank {job.rank} left at step {job.step}")
if job.rank == 0:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"updates: {int(optimizer.state[layers[0].weight]['step'])}")
    print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")
if best := job.best:
    state.load(best)
    if job.rank == 0:
        print(f"best: step {best.step}, val_loss {validate()}")
dist.destroy_process_group()
