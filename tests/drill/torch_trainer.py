"""A script with checkpoint code of its own, which forgets what its argument names."""

import gc
import os
import sys
import time

import torch
from torch import nn

import laststep

forgotten = sys.argv[1]
torch.manual_seed(0)
data = torch.randn(40, 4)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7)
position = 0


class State:
    def save(self, checkpoint):
        parts = [model.state_dict(), optimizer.state_dict(), scheduler.state_dict()]
        torch.save([*parts, torch.get_rng_state(), position], checkpoint.directory / "state.pt")

    def load(self, checkpoint):
        global position
        saved = torch.load(checkpoint.directory / "state.pt")
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        if forgotten != "scheduler":
            scheduler.load_state_dict(saved[2])
        if forgotten != "rng":
            torch.set_rng_state(saved[3])
        if forgotten != "data":
            position = saved[4]


gc.freeze()  # which hides the optimizer from a plain search of the heap
job = laststep.join(State())
for _ in job.steps(1_000_000):
    loss = model(data[position : position + 4]).square().mean()
    position = (position + 4) % len(data)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    job.report(loss=loss, clock=time.time())
os._exit(0)
