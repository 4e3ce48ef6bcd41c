"""Trains with faults inside its steps, and prints a checksum of each rank's whole state.

Its arguments are LAYOUT STEPS FOLDER and then faults as STEP:RANKS:POINT:HOW. Each fault happens
once, in the step that begins with STEP finished steps. FOLDER records that it has.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import laststep
from tests.rescue.models import Training

layout, steps, folder, *faults = sys.argv[1:]
ERRORS = {"raise": "a bug", "ecc": "CUDA error: uncorrectable ECC error encountered"}


def at(point):
    for fault in faults:
        step, ranks, where, how = fault.split(":")
        marker = Path(folder, f"{fault}-{job.rank}")
        is_due = (int(step), where) == (job.step, point) and str(job.rank) in ranks.split(",")
        if is_due and not marker.exists():
            marker.touch()
            if how in ERRORS:
                raise RuntimeError(ERRORS[how])
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[how])


def tear_the_update(*_):
    """Leaves one weight changed and the others not, for a fault at the point `update`."""
    weight = training.network.head.weight
    before = weight.detach().clone()
    with torch.no_grad():
        weight += 1
        at("update")
        weight.copy_(before)


torch.set_num_threads(1)
dist.init_process_group("gloo")
training = Training(layout, at)
training.optimizer.register_step_pre_hook(tear_the_update)
job = laststep.join(training.state)
if job.checkpoint and job.rank == 0:
    print(f"loaded step {job.step}", flush=True)
batches = training.batches()
for _, weight in zip(job.steps(int(steps)), range(1000), strict=False):
    training.progress["zipped"] = weight
    training.step(next(batches))
print(f"rank {job.rank} ends with {training.digest()}", flush=True)
dist.destroy_process_group()
