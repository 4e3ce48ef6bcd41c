"""Trains the paced workload with laststep, and records how long saves and loads take."""

import laststep
import laststep.torch
from benchmarks.paced.timing import time_saves_and_loads
from benchmarks.paced.workload import Workload

work = Workload()
time_saves_and_loads(work.journal)
job = laststep.join(laststep.torch.State(model=work.model, optimizer=work.optimizer))
for step in job.steps():
    work.train(step)
