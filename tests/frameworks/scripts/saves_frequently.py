"""`saves_frequently.py STEP SCRIPT...` runs a script, with a frequent save at each step after STEP.

A regular save must be due at STEP. The first attempt then waits before each step for whatever would
make it skip a frequent save, so that the outcome does not depend on the machine's speed.
"""

import runpy
import sys
import time

from laststep._runtime.frequent_schedule import FrequentSchedule
from laststep.job import Job
from laststep_common.formats import shared_memory

REGULAR_STEP = int(sys.argv[1])


def is_ready(job):
    rank, orders = job._rank, job._rank.orders
    return (
        (rank.frequent._interval or any(each.frequent_steps for each in orders.decisions))
        and shared_memory.need(job._checkpointer.memory_tier.folder, 1) is not None
        and rank.frequent.is_settled(orders.frequent_settled)
    )


def advance(job, plain=Job.advance):
    if job.checkpoint is None:
        time.sleep(0.1)  # the sidecar must see several steps, to learn their speed
        if job.step >= REGULAR_STEP:
            job._checkpointer.finish_write()
            while not is_ready(job):
                time.sleep(0.02)
    return plain(job)


def set_interval(schedule, step, interval, plain=FrequentSchedule.set_interval):
    plain(schedule, step, interval and 1)


Job.advance, FrequentSchedule.set_interval = advance, set_interval
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
