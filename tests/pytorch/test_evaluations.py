"""Evaluations and peeks at a Loader, wherever a script has them, are the same after a resume."""

import contextlib

import pytest
import torch

from laststep.torch import Loader
from tests.pytorch.resumes import calm_and_resumed
from tests.pytorch.test_loader_habits import Rows, bar, endless

MODES = pytest.mark.parametrize(
    "mode", [torch.no_grad, contextlib.nullcontext], ids=["under no_grad", "with gradients on"]
)


def evaluate(loader, mode):
    seen = []
    with mode():
        for batch in loader:
            seen.append(int(batch))
    return seen


def after_each_epoch(join, mode):
    loader, trace = Loader(Rows(), 1), []
    job = join(data=loader, trace=trace)
    for _ in range(loader.epoch, 2):
        for batch in loader:
            trace.append(int(batch))
            job.advance()
        trace.append(evaluate(loader, mode))
    return trace


@MODES
def test_an_evaluation_on_the_training_data_after_each_epoch_resumes_exactly(tmp_path, mode):
    calm, resumed = calm_and_resumed(tmp_path, after_each_epoch, mode, at=(6, 7))
    assert calm[:6] + calm[7:13] == [*range(6), *range(10, 16)]
    assert resumed == dict.fromkeys((6, 7), calm)


def before_a_step(join, mode, at):
    loader, trace = Loader(Rows(), 1), []
    job, batches = join(data=loader, trace=trace), endless(loader)
    for step in job.steps(8):
        if step in at:
            trace.append(evaluate(loader, mode))
        trace.append(int(next(batches)))
    return trace


@pytest.mark.parametrize(
    ("mode", "at"),
    [(torch.no_grad, (0, 2, 6)), (torch.no_grad, (2, 6)), (contextlib.nullcontext, (2, 6))],
)
def test_an_evaluation_that_opens_the_resumed_step_leaves_it_its_batches(tmp_path, mode, at):
    calm, resumed = calm_and_resumed(tmp_path, before_a_step, mode, at, at=(1, 2, 6))
    assert [each for each in calm if isinstance(each, int)] == [*range(6), 10, 11]
    assert resumed == dict.fromkeys((1, 2, 6), calm)


def look_behind_the_bar(join):
    torch.manual_seed(0)
    loader, trace = Loader(Rows(), 1), []
    job = join(data=loader, trace=trace)
    steps = bar(job.steps(4))
    next(iter(Loader(Rows(), 1)))
    noise, batches = torch.rand(()), endless(loader)
    for _ in steps:
        trace.append((next(batches) + noise + torch.rand(())).item())
    return trace


def test_a_peek_between_steps_and_its_loop_is_part_of_the_set_up(tmp_path):
    calm, resumed = calm_and_resumed(tmp_path, look_behind_the_bar, at=[2])
    assert resumed[2] == calm
