"""A DDP script with laststep's own state. With the argument `counter`, it leaves one out."""

import sys

import torch
from torch import distributed, nn

import laststep
import laststep.torch

distributed.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
torch.manual_seed(distributed.get_rank())
job = laststep.join(laststep.torch.State(model=model, optimizer=optimizer))
count = 0
for step in job.steps(1_000_000):
    scale = 1 + (count if sys.argv[1] == "counter" else step)
    loss = model(torch.randn(4, 4)).square().mean() / scale
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    job.report(loss=loss)
    count += sys.argv[1] == "counter"
