"""Trains the job that `restart.py` kills, under any launcher: `restart_trainer.py FOLDER`.

A small DDP model with AdamW. Each rank notes in FOLDER/journal when it has made its first step, and
when it has trained on past a checkpoint.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import laststep.torch
from laststep_common.protocol.messages import SOCKET_VARIABLE

SAVE_EVERY = 20
SETTLED_AFTER = 4 * SAVE_EVERY + SAVE_EVERY // 2
STEP_SECONDS = 0.01


def steps_with_own_checkpoints(path, model, optimizer):
    """Yields step numbers, resuming and saving with `torch.save` instead of laststep."""
    step = 0
    if path.exists():
        step, weights, moments = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    while True:
        yield step
        step += 1
        if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            torch.save([step, model.state_dict(), optimizer.state_dict()], path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)


def train(folder):
    times = {"started": time.time()}

    def note(event, **facts):
        entry = {"event": event, "rank": dist.get_rank(), "pid": os.getpid(), **facts}
        with (folder / "journal").open("a") as journal:
            journal.write(json.dumps(entry) + "\n")

    dist.init_process_group("gloo")
    times["connected"] = time.time()
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    times["built"] = time.time()
    if SOCKET_VARIABLE in os.environ:
        steps = laststep.join(laststep.torch.State(model=model, optimizer=optimizer)).steps()
    else:
        steps = steps_with_own_checkpoints(folder / "state.pt", model, optimizer)
    first = None  # not `enumerate`, whose count a resume continues
    for step in steps:
        first = step if first is None else first
        times.setdefault("loaded", time.time())
        optimizer.zero_grad()
        model(torch.randn(32, 64)).square().mean().backward()
        optimizer.step()
        if step == first:
            note("first step", step=step, times=times | {"stepped": time.time()})
        if step == first + SETTLED_AFTER:
            note("settled")
        time.sleep(STEP_SECONDS)


if __name__ == "__main__":
    train(Path(sys.argv[1]))
