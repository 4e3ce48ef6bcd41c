"""Trains with DDP until a given file exists, then checks its weights against a plain run's."""

import itertools
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import laststep
import laststep.torch


def build():
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, laststep.torch.Loader(data, batch_size=4, shuffle=True)


def updates(model, optimizer, loader):
    """Runs one optimizer step for each iteration, without end."""
    while True:
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            yield


def main():
    dist.init_process_group("gloo")
    model, optimizer, loader = build()
    job = laststep.join(laststep.torch.State(model=model, optimizer=optimizer, data=loader))
    training = updates(model, optimizer, loader)
    for _ in job.steps():
        next(training)
        time.sleep(0.2)
        if job.rank == 0 and Path(sys.argv[1]).exists():
            job.stop("told to")

    calm, *others = build()
    list(itertools.islice(updates(calm, *others), job.step))
    assert all(map(torch.equal, model.parameters(), calm.parameters())), "the weights differ"
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
