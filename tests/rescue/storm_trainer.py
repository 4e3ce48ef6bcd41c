"""Trains until the file `finish` appears in FOLDER, with a pause at each point of a step.

Each rank keeps a file there for each attempt, with the step that it resumed and the steps finished.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import laststep
from tests.rescue.models import Training

PAUSE_SECONDS = 0.01

folder = Path(sys.argv[1])
torch.set_num_threads(1)
dist.init_process_group("gloo")
training = Training("ddp", lambda point: time.sleep(PAUSE_SECONDS))
job = laststep.join(training.state)
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
progress = os.open(folder / f"progress-{attempt}-{job.rank}", os.O_WRONLY | os.O_CREAT)
resumed, batches = job.step, training.batches()
for step in job.steps():
    os.pwrite(progress, f"{resumed:9} {step:9}".encode(), 0)
    if job.rank == 0 and (folder / "finish").exists():
        job.stop()
    training.step(next(batches))
(folder / f"end-{job.rank}").write_text(f"{job.step} {training.digest()}")
dist.destroy_process_group()
