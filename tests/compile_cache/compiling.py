"""Trains a compiled step, and prints what each attempt has compiled and what it has found cached.

The arguments are `torch` or `jax`, and the type of device.
"""

import collections
import os
import sys
import time

import laststep

STEPS = 100_000
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1


def with_torch(device):
    import torch
    from torch._dynamo.utils import counters

    from laststep.torch import State

    model = torch.nn.Linear(4, 4, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss_of = torch.compile(lambda batch: model(batch).sin().sum())

    def step():
        loss_of(torch.ones(4, device=device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def counts():
        return counters["inductor"]["fxgraph_cache_miss"], counters["inductor"]["fxgraph_cache_hit"]

    return State(model=model, optimizer=optimizer), step, counts


def with_jax(device):
    import jax

    import laststep.jax

    laststep.jax.initialize()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    state, events = laststep.jax.State({"weights": jax.numpy.ones(4)}), collections.Counter()
    update = jax.jit(lambda tree: jax.tree.map(jax.numpy.sin, tree))

    def step():
        def count(event, **_):
            events[event.rpartition("/")[2]] += 1

        jax.monitoring.register_event_listener(count)
        state.value = update(state.value)
        jax.monitoring.clear_event_listeners()

    def counts():
        return events["compile_requests_use_cache"] - events["cache_hits"], events["cache_hits"]

    return state, step, counts


state, step, counts = {"torch": with_torch, "jax": with_jax}[sys.argv[1]](sys.argv[2])
job = laststep.join(state)
first = job.step
for _ in job.steps(STEPS):
    step()
    if job.step == first:
        print("attempt {}: {} compiled, {} cached".format(ATTEMPT, *counts()))
    if int(os.environ["LAST_ATTEMPT"]) == ATTEMPT:
        break
    time.sleep(0.02)
job.finish()
