"""Trains the paced workload, and never saves."""

import itertools

from benchmarks.paced.workload import Workload

work = Workload()
for step in itertools.count():
    work.train(step)
