"""Trains the paced JAX workload with laststep."""

import laststep
import laststep.jax
from benchmarks.paced.jax_workload import JaxWorkload

laststep.jax.initialize()
work = JaxWorkload()
state = laststep.jax.State(work.initial())
for step in laststep.join(state).steps():
    state.value = work.train(state.value, step)
