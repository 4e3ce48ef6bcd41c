"""Trains the paced JAX workload, and never saves."""

import itertools
import os

import jax

from benchmarks.paced.jax_workload import JaxWorkload

address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
jax.distributed.initialize(address, size, rank, cluster_detection_method="deactivate")
work = JaxWorkload()
state = work.initial()
for step in itertools.count():
    state = work.train(state, step)
