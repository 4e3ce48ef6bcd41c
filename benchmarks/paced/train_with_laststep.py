"""Trains the paced workload with laststep, and records how long saves and loads take."""

import time

import laststep
import laststep.torch
from benchmarks.paced.workload import Workload

work = Workload()


class TimedState(laststep.torch.State):
    """A State that writes the duration of each save and load to the journal."""

    def save(self, checkpoint):
        start, written = time.time(), super().save(checkpoint)
        written.add_done_callback(lambda _: work.journal.note("save", seconds=time.time() - start))
        return written

    def load(self, checkpoint):
        start = time.time()
        super().load(checkpoint)
        work.journal.note("load", seconds=time.time() - start)


job = laststep.join(TimedState(model=work.model, optimizer=work.optimizer))
for step in job.steps():
    work.train(step)
