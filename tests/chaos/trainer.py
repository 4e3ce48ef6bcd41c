"""Trains a tiny DDP model whose weights depend on every step, each rank's RNG and the data order.

`trainer.py FOLDER` trains slowly until FOLDER/stop exists. `trainer.py FOLDER STEPS` trains that
far at full speed. Each rank writes down what it does in FOLDER/journal, for `losses`.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import laststep
import laststep.torch

STEP_SECONDS = 0.1
SAVE_SECONDS = 0.3
SLOW_SAVE_SECONDS = 4.0
FOLDER = Path(sys.argv[1])


def note(event, step=0):
    """Appends an event to this rank's journal."""
    name = f"{os.environ['LASTSTEP_ATTEMPT_TOKEN']}.{os.environ['RANK']}"
    with (FOLDER / "journal" / name).open("a") as journal:
        journal.write(json.dumps({"event": event, "step": step, "time": time.time()}) + "\n")


class SlowState(laststep.torch.State):
    """A State that records its saves in the journal and prolongs them."""

    _last = None

    def save(self, checkpoint):
        """Saves, and then sleeps so that a fault can land before the result is reported."""
        # The library has concluded the last save, with its flush, before it begins this one.
        if self._last and has_succeeded(self._last[1]):
            note("written", self._last[0])
        note("saving", checkpoint.step)
        self._last = None
        writing = super().save(checkpoint)
        self._last = checkpoint.step, writing
        time.sleep(SLOW_SAVE_SECONDS if (FOLDER / "slow").exists() else SAVE_SECONDS)
        return writing


def has_succeeded(writing):
    return writing is None or (not writing.cancelled() and writing.exception() is None)


def endless(loader):
    while True:
        yield from loader


def publish(path, text):
    """Writes a file atomically."""
    draft = path.with_suffix(f".{time.time_ns()}")
    draft.write_text(text)
    draft.replace(path)


def train(folder, total):
    note("started")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    inputs = torch.randn(300, 8)
    rows = torch.cat([inputs, inputs.sin().sum(1, keepdim=True)], 1)
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loader = laststep.torch.Loader(rows, batch_size=8, shuffle=True)
    job = laststep.join(SlowState(model=model, optimizer=optimizer, data=loader))
    note("joined", job.step)
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
    batches = endless(loader)
    for step in job.steps(total):
        batch = next(batches)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch[:, :-1]), batch[:, -1:]).backward()
        optimizer.step()
        if total is None:
            note("trained", step + 1)
            time.sleep(STEP_SECONDS)
        if total is None and job.rank == 0:
            publish(folder / "progress", f"{attempt} {step}")
            if (folder / "stop").exists():
                job.stop("no more faults")
    weights = torch.cat([each.detach().flatten() for each in layers.parameters()])
    assert weights.isfinite().all()
    publish(folder / f"weights-{job.rank}", hashlib.sha256(weights.numpy().tobytes()).hexdigest())


if __name__ == "__main__":
    try:
        train(FOLDER, int(sys.argv[2]) if sys.argv[2:] else None)
    except laststep.Interrupted as interruption:
        note("interrupted")
        os._exit(interruption.code)  # Unloading PyTorch takes a second.
    os._exit(0)
