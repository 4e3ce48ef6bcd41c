"""A script that trains with state that its State lacks is refused before a step is counted."""

import copy
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import SGD, Adam, lr_scheduler, swa_utils
from torch.utils.data import DataLoader

import laststep
from laststep.torch import State
from tests.pytorch.attempts import Attempts
from tests.pytorch.ranks import run_ranks


@pytest.fixture
def model():
    return nn.Linear(2, 1)


def update(model, *optimizers):
    model(torch.ones(2)).backward()
    for each in optimizers:
        each.step()
        each.zero_grad()


def test_an_unsaved_optimizer_of_the_states_model_is_refused_at_join(model):
    optimizer = Adam(model.parameters())
    with pytest.raises(laststep.UsageError, match=r"lacks the Adam.*add it to the State"):
        laststep.join(State(model=model))
    laststep.join(State(model=model, optimizer=optimizer))


def test_an_unsaved_scheduler_is_refused_at_join(model):
    optimizer = Adam(model.parameters())
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(laststep.UsageError, match="lacks the StepLR"):
        laststep.join(state := State(model=model, optimizer=optimizer))
    state.exclude(scheduler)
    laststep.join(state)


def test_an_unsaved_parameter_is_refused_at_join_and_when_its_group_is_added(model):
    temperature = nn.Parameter(torch.ones(7))
    optimizer = Adam([*model.parameters(), temperature])
    with pytest.raises(laststep.UsageError, match=r"parameter of shape \[7\], in group 0"):
        laststep.join(State(model=model, optimizer=optimizer))
    job = laststep.join(State(model=model, optimizer=optimizer, temperature=temperature))
    update(model, optimizer)
    job.advance()
    optimizer.add_param_group({"params": nn.Parameter(torch.ones(3))})
    with pytest.raises(laststep.UsageError, match=r"parameter of shape \[3\], in group 1"):
        update(model, optimizer)


@pytest.mark.parametrize("kind", [Adam, SGD])
def test_the_optimizer_of_another_model_is_refused_at_its_first_step(model, kind):
    critic = nn.Linear(2, 1)
    optimizer = kind(critic.parameters())
    job = laststep.join(State(model=model))
    with pytest.raises(laststep.UsageError, match=f"lacks the {kind.__name__} that has just"):
        update(critic, optimizer)
    assert job.step == 0


def test_an_optimizer_that_is_built_after_join_is_refused(model):
    job = laststep.join(State(model=model))
    optimizer = Adam(model.parameters())
    with pytest.raises(laststep.UsageError, match=r"lacks the Adam.*before laststep\.join"):
        for _ in job.steps(3):
            update(model, optimizer)
    assert job.step == 0


def test_an_optimizer_that_the_loop_builds_and_keeps_is_refused_at_its_second_step(model):
    optimizers = [Adam(model.parameters())]
    job = laststep.join(State(model=model, optimizer=optimizers[0]))
    with pytest.raises(laststep.UsageError, match="lacks the Adam"):
        for step in job.steps(9):
            optimizers += [Adam(model.parameters())] if step == 3 else []
            update(model, optimizers[-1])
    assert job.step == 4


def test_a_loop_that_will_replace_its_optimizer_is_refused_in_its_first_step(model):
    optimizer = Adam(model.parameters())
    job = laststep.join(State(model=model, optimizer=optimizer))
    with pytest.raises(laststep.UsageError, match=r"replaces the State's Adam.*Build both"):
        for step in job.steps(9):
            optimizer = SGD(model.parameters()) if step == 3 else optimizer
            update(model, optimizer)
    assert job.step == 0


def test_a_loop_may_choose_among_the_states_optimizers(model):
    optimizers = [Adam(model.parameters()), SGD(model.parameters())]
    job = laststep.join(State(model=model, optimizers=optimizers))
    for step in job.steps(4):
        optimizer = optimizers[step // 2]
        update(model, optimizer)
    assert job.step == 4


def test_parameters_that_are_added_after_join_make_a_checkpoint_unresumable(model):
    job = laststep.join(state := State(model=model))
    job.advance()
    model.dropout = nn.Dropout()
    assert state.why_unresumable() is None
    model.head = nn.Linear(1, 1, bias=False)
    assert "model/head.weight since laststep.join()" in state.why_unresumable()

    job = laststep.join(State(model=model))
    model.head = nn.Linear(1, 2, bias=False)
    with pytest.raises(laststep.UsageError, match="Build the model whole before join"):
        job.advance()


@pytest.mark.parametrize("missing", ["AveragedModel", "Linear", "GradScaler"])
def test_an_average_or_a_scaler_that_the_first_step_changes_is_refused(model, missing):
    optimizer = Adam(model.parameters())
    others = {
        "AveragedModel": swa_utils.AveragedModel(model),
        "Linear": copy.deepcopy(model),
        "GradScaler": torch.amp.GradScaler("cpu"),
    }
    held = {name: each for name, each in others.items() if name != missing}
    job = laststep.join(State(model=model, optimizer=optimizer, **held))
    others["GradScaler"].scale(model(torch.ones(2))).backward()
    others["GradScaler"].step(optimizer)
    others["GradScaler"].update()
    others["AveragedModel"].update_parameters(model)
    others["Linear"].weight.data.lerp_(model.weight.data, 0.5)
    with pytest.raises(laststep.UsageError, match=f"lacks the {missing} that the first step"):
        job.advance()
    assert job.step == 0


def test_what_keeps_nothing_between_steps_may_stay_outside(model):
    Adam(model.parameters())  # dropped at once, as after a search for the learning rate
    optimizer, teacher = SGD(model.parameters()), nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    job = laststep.join(State(model=model))
    for _ in job.steps(3):
        attack = torch.zeros(2, requires_grad=True)
        inner = Adam([attack])
        for _ in range(2):
            scaler.scale(teacher(attack).sum()).backward()
            inner.step()
        update(model, optimizer)
    assert job.step == 3


def test_the_rate_of_a_plain_sgd_outside_the_state_is_saved_all_the_same(tmp_path):
    def halving(join):
        model = nn.Linear(2, 1)
        optimizer = SGD(model.parameters(), lr=16)
        for _ in join(State(model=model)).steps(4):
            update(model, optimizer)
            optimizer.param_groups[0]["lr"] /= 2
        return optimizer.param_groups[0]["lr"]

    assert Attempts(tmp_path).finish(halving, preempt_at=[1, 3]) == 1


@pytest.mark.parametrize("late", ["scheduler", "progress"])
def test_an_item_that_changes_after_advance_is_refused(model, late):
    optimizer, progress = Adam(model.parameters()), {"seen": 0}
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    state = State(model=model, optimizer=optimizer, scheduler=scheduler, progress=progress)
    job, log = laststep.join(state), []
    with pytest.raises(laststep.UsageError, match=rf"changes {late} after job\.advance\(\)"):
        for _ in range(late == "scheduler"):
            update(model, optimizer)
            job.advance()
            scheduler.step()
        for _ in range(2):
            if not job.advance():
                break
            log.append(job.step)
            progress["seen"] += 1
    assert job.step == 0


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


class Average:
    def __init__(self, model):
        self.copy = copy.deepcopy(model)

    def follow(self, model):
        for own, other in zip(self.copy.parameters(), model.parameters(), strict=True):
            own.data.lerp_(other.data, 0.1)

    def look_at(self, model):
        scores = {}
        for name, each in model.named_parameters():
            scores[name] = each.detach().clone().abs_()


def rate_in_a_function(job, model, optimizer, average, total):
    for _ in range(2):
        job.advance()
        set_rate(optimizer, 0.1)


def average_in_a_method(job, model, optimizer, average, total):
    for _ in range(2):
        if job.advance():
            average.follow(model)


def sum_in_the_caller(job, model, optimizer, average, total):
    def step():
        job.advance()

    for _ in range(2):
        step()
        total += 1


def only_looks(job, model, optimizer, average, total):
    count = 0
    for _ in range(2):
        job.advance()
        average.look_at(model)
        optimizer.zero_grad()
        count += job.step


def run_with_items(loop, model):
    optimizer, average, total = Adam(model.parameters()), Average(model), torch.zeros(())
    job = laststep.join(State(model=model, optimizer=optimizer, average=average.copy, total=total))
    loop(job, model, optimizer, average, total)
    return job.step


@pytest.mark.parametrize("loop", [rate_in_a_function, average_in_a_method, sum_in_the_caller])
def test_an_item_that_another_function_changes_after_advance_is_refused(model, loop):
    with pytest.raises(laststep.UsageError, match=r"after job\.advance\(\)"):
        run_with_items(loop, model)


def test_code_after_advance_that_changes_no_item_is_allowed(model):
    assert run_with_items(only_looks, model) == 2


def validates(job, draw, loader):
    def validate():
        for _, batch in enumerate(loader):
            batch.sum()

    for _ in range(2):
        draw()
        job.advance()
        if math.gcd(job.step, 100) == 100:
            validate()


def validates_in_a_comprehension(job, draw, loader):
    for _ in range(2):
        draw()
        job.advance()
        sum(batch.sum() for batch in loader)


def samples(job, draw, loader):
    for _ in range(2):
        draw()
        job.advance()
        if job.step % 100 == 0:
            torch.randn(1)


def counts_batches(job, draw, loader):
    for _ in range(2):
        draw()
        job.advance()
        for _ in range(len(loader)):
            pass


def dropout():
    nn.functional.dropout(torch.ones(4))


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        (validates, r"iterates over enumerate\(loader\)"),
        (validates_in_a_comprehension, "iterates over loader"),
        (samples, r"calls torch\.randn\(\)"),
    ],
)
def test_a_draw_after_advance_from_the_generator_of_the_steps_is_refused(loop, cause):
    job = laststep.join(State())
    with pytest.raises(laststep.UsageError, match=rf"line [1-9].* {cause} after job\.advance"):
        loop(job, dropout, DataLoader(range(2)))
    assert job.step == 0


@pytest.mark.parametrize(
    ("loop", "draw", "generator"),
    [
        (validates, random.random, None),
        (samples, random.random, None),
        (validates, dropout, torch.Generator()),
        (counts_batches, dropout, None),
    ],
)
def test_code_after_advance_that_leaves_the_generator_of_the_steps_is_allowed(
    loop, draw, generator
):
    job = laststep.join(State())
    loop(job, draw, DataLoader(range(2), generator=generator))
    assert job.step == 2


class Trainer:
    def __init__(self, model):
        self.model, self.optimizer = model, Adam(model.parameters())
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 1)

    def state_dict(self):
        return {name: each.state_dict() for name, each in vars(self).items()}

    def load_state_dict(self, state):
        for name, each in vars(self).items():
            each.load_state_dict(state[name])


def test_what_an_item_holds_counts_as_saved(model):
    trainer = Trainer(model)
    job = laststep.join(State(trainer=trainer))
    for _ in job.steps(3):
        update(model, trainer.optimizer)
        trainer.scheduler.step()
    assert job.step == 3


def end_a_step_without_reducing():
    model = fully_shard(nn.Linear(2, 2))
    job = laststep.join(State(model=model))
    model.set_requires_gradient_sync(False)
    model(torch.ones(2)).sum().backward()
    with pytest.raises(laststep.UsageError, match="one step for each optimizer update"):
        job.advance()
    dist.barrier()


def test_gradients_that_fsdp_has_not_reduced_are_refused():
    run_ranks(2, end_a_step_without_reducing)
