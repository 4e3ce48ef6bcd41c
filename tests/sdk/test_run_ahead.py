"""How far the host may count ahead of its device. No GPU has run this: CUDA is a stand-in."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace

import pytest

from laststep._runtime import run_ahead


class Cuda:
    """`torch.cuda`, for a script that trains on GPU 1 and has never called `set_device`."""

    def __init__(self, step_seconds):
        self.step_seconds, self.dispatched, self.completed = step_seconds, 0, 0
        self.current, self.capturing, self.events = 0, False, []

    def is_initialized(self):
        return True

    def device_count(self):
        return 2

    def memory_reserved(self, index):
        return index << 30

    def is_current_stream_capturing(self):
        return self.capturing

    @contextlib.contextmanager
    def device(self, index):
        outer, self.current = self.current, index
        yield
        self.current = outer

    def Event(self, blocking):
        step = self.dispatched

        def synchronize():
            assert not self.capturing
            self.completed = max(self.completed, step)

        return SimpleNamespace(
            record=lambda: self.events.append(self.current), synchronize=synchronize
        )

    def leads(self, end_step, steps):
        """Dispatch steps that take the host no time. Returns how far it is ahead after each."""
        leads = []
        for _ in range(steps):
            self.dispatched += 1
            end_step()
            leads.append(self.dispatched - self.completed)
        return leads


@pytest.fixture
def gpu(monkeypatch):
    def gpu(step_seconds):
        cuda = Cuda(step_seconds)
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
        limiter = run_ahead.Limiter(
            [run_ahead._cuda_mark()], clock=lambda: cuda.completed * cuda.step_seconds
        )
        return cuda, limiter.end_step

    return gpu


def test_slow_steps_leave_the_device_exactly_one_step_to_work_on(gpu):
    cuda, end_step = gpu(step_seconds=5)
    assert cuda.leads(end_step, 40) == [1] * 40
    assert set(cuda.events) == {1}, "an event on GPU 0 would create a context there"


def test_fast_steps_share_a_mark_and_the_lead_stays_under_half_a_second(gpu):
    cuda, end_step = gpu(step_seconds=0.005)
    assert max(cuda.leads(end_step, 1000)) * cuda.step_seconds < 0.5
    assert len(cuda.events) < 100


def test_the_lead_shrinks_when_steps_become_slow(gpu):
    cuda, end_step = gpu(step_seconds=0.005)
    cuda.leads(end_step, 100)
    cuda.step_seconds = 5
    assert cuda.leads(end_step, 40)[-20:] == [1] * 20


def test_a_graph_that_is_being_captured_is_left_alone(gpu):
    cuda, end_step = gpu(step_seconds=5)
    cuda.leads(end_step, 1)
    cuda.capturing = True
    assert (cuda.leads(end_step, 1), len(cuda.events)) == ([2], 1)


JAX_LOOP = """
import os, types
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
import jax, jax.numpy as jnp
from laststep._runtime import run_ahead

run_ahead.MARK_SECONDS = 0  # every step counts as slow

def step(weights):
    weights = jax.lax.fori_loop(0, 30, lambda _, w: jnp.tanh(w @ w), weights)
    return weights, weights.sum()

step = jax.jit(step, donate_argnums=0)

def leads(state, weights, limiter=run_ahead.limiter):
    losses, leads, end_step = [], [], limiter(state)
    for _ in range(10):
        weights, loss = step(weights)
        if hasattr(state, "value"):
            state.value = {"weights": weights, "key": jax.random.key(0), "epoch": 3}
        end_step()
        losses.append(loss)
        leads.append(sum(not each.is_ready() for each in losses))
    weights.block_until_ready()
    return max(leads)

print(leads(object(), jnp.ones((256, 256)), limiter=lambda _: lambda: None))
print(leads(types.SimpleNamespace(value=None), jnp.ones((256, 256))))
print(leads(object(), jnp.ones((256, 256))))
mesh = jax.sharding.Mesh(jax.devices(), ["data"])
with jax.set_mesh(mesh):
    sharded = jax.device_put(jnp.ones((256, 256)), jax.NamedSharding(mesh, jax.P()))
    print(leads(types.SimpleNamespace(value=None), sharded))
"""


def test_jax_stays_close_to_its_device_with_donation_with_any_state_and_under_a_mesh():
    run = subprocess.run([sys.executable, "-c", JAX_LOOP], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    unlimited, *limited = map(int, run.stdout.split())
    assert unlimited > 2, "or this would test nothing"
    # The step before may show as pending for a moment after the wait for it has ended.
    assert [lead in (1, 2) for lead in limited] == [True] * 3, limited


def test_a_job_waits_for_the_device_before_it_counts_each_step_after_the_first(rig):
    (rank,) = rig.start(workers=1)
    rank.run("waits = []")
    rank.run("laststep._runtime.run_ahead.limiter = lambda state: lambda: waits.append(job.step)")
    rank.do("train(50)")
    assert rank.do("waits") == list(range(1, 50))
