"""What a script does before its loop, or beside the steps, is the same after a resume."""

import itertools
import random
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import laststep
from laststep.torch import Loader, State
from tests.pytorch.attempts import Attempts
from tests.pytorch.ranks import checkpoint_at
from tests.pytorch.resumes import Attempt, calm_and_resumed, small_heap
from tests.pytorch.test_loader_habits import Rows, endless


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def draw():
    return torch.rand(()).item(), random.random(), float(np.random.rand())


def one_step(job, trace, split):
    trace.append((split, draw()))
    job.advance()


def while_loop(job, trace, split, loader):
    while job.step < 8:
        trace.append((split, draw()))
        job.advance()


def steps_in_a_function(job, trace, split, loader):
    first, more = job.step, [draw() for _ in range(2)]
    for _ in range(first, 8):
        one_step(job, trace, [split, more])


def epochs_in_a_function(job, trace, split, loader):
    def one_epoch():
        for _ in loader:
            one_step(job, trace, split)

    for _ in range(loader.epoch, 2):
        one_epoch()
        trace.append(draw())


def with_a_split(join, loop):
    seed()
    trace, loader = [], Loader(Rows(), 1)
    job = join(trace=trace, data=loader)
    loop(job, trace, draw(), loader)
    assert sys.gettrace() is None
    return trace


@pytest.mark.parametrize("loop", [while_loop, steps_in_a_function, epochs_in_a_function])
def test_draws_before_a_loop_of_ones_own_are_the_same_at_each_start(tmp_path, caplog, loop):
    calm, resumed = calm_and_resumed(tmp_path, with_a_split, loop, at=(2, 6, 7))
    assert resumed == dict.fromkeys((2, 6, 7), calm)
    assert "not exact" not in caplog.text


def test_a_resume_that_cannot_see_its_loop_begin_says_so(tmp_path, caplog):
    Attempt(tmp_path, saves=[2]).run(with_a_split, while_loop)
    with mock.patch.object(laststep._loop.start, "joined"):
        Attempt(tmp_path, 2).run(with_a_split, while_loop)
    assert "generators were restored one step late" in caplog.text


def sample_after_the_loop(join, before, inside):
    seed()
    job = join(progress={})
    split = [draw() for _ in range(before)]
    if not job.done:
        [draw() for _ in range(inside)]
        for _ in job.steps(3):
            draw()
    return split, draw()


@pytest.mark.parametrize(("before", "inside"), [(0, 0), (1, 0), (0, 1)])
def test_draws_after_the_skipped_loop_of_a_finished_run_are_the_same(tmp_path, before, inside):
    calm = Attempt(tmp_path, saves=[3]).run(sample_after_the_loop, before, inside)
    with mock.patch.object(laststep.Job, "done", True):
        assert Attempt(tmp_path, 3).run(sample_after_the_loop, before, inside) == calm


def whole(loader):
    return lambda: [int(each) for each in loader]


def capped(loader):
    return lambda: [int(each) for each in itertools.islice(loader, 2)]


def from_a_generator(loader):
    batches = endless(loader)
    return lambda: [int(next(batches)) for _ in range(4)]


def from_a_new_iterator(loader):
    held = {}

    def evaluate():
        held["batches"] = iter(loader)
        return int(next(held["batches"])), int(next(held["batches"]))

    return evaluate


def from_a_new_loader(loader):
    return lambda: whole(Loader(Rows(), 1, shuffle=True))()


def validating(join, evaluator, baseline, in_state=False):
    trace = []
    validation = Loader(Rows(), 1, shuffle=True)
    job = join(trace=trace, **({"validation": validation} if in_state else {}))
    evaluate = torch.no_grad()(evaluator(validation))
    first = evaluate() if baseline else None
    for step in job.steps(8):
        if step % 2:
            trace.append(evaluate())
    return first, trace


@pytest.mark.parametrize("baseline", [False, True], ids=["", "after a baseline"])
@pytest.mark.parametrize(
    "evaluator", [whole, capped, from_a_generator, from_a_new_iterator, from_a_new_loader]
)
def test_a_validation_loader_outside_the_state_goes_on(tmp_path, evaluator, baseline):
    calm, resumed = calm_and_resumed(tmp_path, validating, evaluator, baseline, at=(1, 2, 5))
    assert resumed == dict.fromkeys((1, 2, 5), calm)


def test_a_baseline_uses_up_no_epoch_of_a_validation_loader_in_the_state(tmp_path):
    calm, resumed = calm_and_resumed(tmp_path, validating, whole, True, True, at=(1, 2, 5))
    assert resumed == dict.fromkeys((1, 2, 5), calm)


@pytest.mark.parametrize("in_state", [False, True])
def test_a_save_right_after_a_validation_has_its_loader_in_the_next_epoch(tmp_path, in_state):
    def script(join):
        validation = Loader(Rows(), 1)
        job = join(state := State(**({"validation": validation} if in_state else {})))
        if not job.step:
            job.advance()
            with torch.no_grad():
                list(validation)
            state.save(checkpoint_at(tmp_path / "1", 1)).result()
        job.advance()
        return int(next(iter(validation)))

    with small_heap():
        assert [Attempts(tmp_path, step).run(script) for step in (None, 1)] == [10, 10]


def judged_after_advance(join):
    job = join(progress={})
    while job.step < 4:
        job.advance()
        if job.step == 2:
            job.save({"loss": 1.0})
        if job.step == 3:
            torch.randn(1)


@pytest.mark.parametrize(("step", "call"), [(1, None), (2, "job.save"), (3, "torch.randn")])
def test_a_resume_reports_what_it_skips_after_advance(tmp_path, caplog, step, call):
    def save_in_advance(job, advance=laststep.Job._inspect_step):
        advance(job)
        if job.step + 1 == step:
            with mock.patch.object(laststep.Job, "step", step):
                job._state.save(checkpoint_at(tmp_path / str(step), step)).result()
        job._rank.check_at(0)

    with (
        mock.patch.object(laststep.Job, "_inspect_step", save_in_advance),
        mock.patch.object(
            laststep._runtime.sync_state.SyncState, "_next_check_step", return_value=0
        ),
    ):
        Attempt(tmp_path).run(judged_after_advance)
    Attempt(tmp_path, step).run(judged_after_advance)
    assert (f"which calls {call}()" if call else "") in caplog.text
    assert ("not exact" in caplog.text) == bool(call)
