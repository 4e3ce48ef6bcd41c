"""Reports every step to the logger that its argument names."""

import queue
import sys

import laststep
from laststep import loggers
from laststep._telemetry import logger_queue


class Nothing:
    def save(self, checkpoint):
        pass

    load = save


logger_queue.DRAIN_SECONDS = 0.005
logger_queue.SECONDS_BETWEEN_VALUES = 0  # the tests want every step
kind, directory = sys.argv[1:]
job = laststep.join(Nothing())
if kind == "tensorboard":
    logger = loggers.TensorBoard(directory)
else:
    settings = {"x_disable_stats": True, "x_disable_meta": True}
    logger = loggers.WandB(project="test", mode="offline", dir=directory, settings=settings)
logged = queue.SimpleQueue()
log = logger.log
logger.log = lambda step, metrics: (log(step, metrics), logged.put(step))
job.log_to(logger)
first = job.step
for step in job.steps(30):
    if job.rank == 0 and step > first:
        logged.get()  # so that the kill finds steps logged that will be repeated
    job.report(loss=1 / (step + 1))
    job.report(rank=job.rank)
