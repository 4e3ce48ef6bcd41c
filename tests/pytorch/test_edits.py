"""A value that the script builds differently after a resume takes effect, or is refused by name."""

import functools
import sys
import time
import types
import uuid

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import laststep
from laststep.torch import State
from tests.pytorch.attempts import Attempts
from tests.pytorch.ranks import checkpoint_at
from tests.pytorch.test_changing_state import WarmUp
from tests.pytorch.test_sharding import FIXTURE, fixture_items


def decay(step, *, length):
    return max(0.0, 1 - step / length)


class Decay:
    def __init__(self, length):
        self.length = length

    def __call__(self, step):
        return decay(step, length=self.length)


SCHEDULES = {
    "none": lambda o, args: None,
    "linear": lambda o, args: lr_scheduler.LinearLR(o, 1.0, 0.0, args.steps),
    "cosine": lambda o, args: lr_scheduler.CosineAnnealingLR(o, args.steps, 0.0001),
    "cycle": lambda o, args: lr_scheduler.OneCycleLR(o, args.lr, total_steps=args.steps + 1),
    "closure": lambda o, args: lr_scheduler.LambdaLR(o, lambda n: decay(n, length=args.steps)),
    "partial": lambda o, args: lr_scheduler.LambdaLR(
        o, functools.partial(decay, length=args.steps)
    ),
    "callable": lambda o, args: lr_scheduler.LambdaLR(o, Decay(args.steps)),
    "nested": lambda o, args: WarmUp(o, lr_scheduler.CosineAnnealingLR(o, args.steps)),
    "sequence": lambda o, args: lr_scheduler.SequentialLR(
        o,
        [lr_scheduler.LinearLR(o, 0.1, 1.0, 2), lr_scheduler.CosineAnnealingLR(o, args.steps - 2)],
        [2],
    ),
}


def script(join, schedule, lr=0.1, decay=0.0, steps=4, each_step=lambda group: None, **options):
    """Returns the settings that each step of this attempt trained with."""
    net = nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(net.parameters(), lr=lr, weight_decay=decay, **options)
    scheduler = SCHEDULES[schedule](optimizer, types.SimpleNamespace(lr=lr, steps=steps))
    job = join(State(model=net, optimizer=optimizer, schedulers=[scheduler] if scheduler else []))
    [group], used = optimizer.param_groups, []
    for _ in job.steps(steps):
        used.append((float(group["lr"]), group["weight_decay"], group["betas"]))
        net(torch.ones(2)).backward()
        optimizer.step()
        each_step(group)
        if scheduler:
            scheduler.step()
    return used


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"steps": 8}, " from 4 to 8| from 2 to 6| from 5 to 9"),
        ({"steps": 8, "lr": 0.001, "decay": 0.1}, "weight_decay of group 0 from 0.0 to 0.1"),
    ],
    ids=["longer", "all three"],
)
def test_a_finished_run_goes_on_with_the_schedule_that_the_script_builds_now(
    tmp_path, schedule, edit, named
):
    attempts = Attempts(tmp_path)
    attempts.run(script, schedule, until=4)
    attempts.run(script, schedule, until=6, **edit)
    assert attempts.run(script, schedule, **edit) == script(laststep.join, schedule, **edit)[6:]
    again = Attempts(tmp_path, 4)
    assert again.run(script, schedule, **edit) == script(laststep.join, schedule, **edit)[4:]
    assert again.edits == attempts.edits, "said once, and not at the next resume"
    if (schedule, len(edit)) != ("none", 1):
        [said] = again.edits
        assert any(each in said for each in named.split("|"))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_unchanged_script_is_no_edit(tmp_path, schedule):
    attempts = Attempts(tmp_path)
    assert (
        attempts.finish(script, schedule, preempt_at=[1, 2]) == script(laststep.join, schedule)[2:]
    )
    assert attempts.edits == []


def test_another_kind_of_scheduler_takes_over_at_the_runs_step(tmp_path):
    attempts = Attempts(tmp_path)
    attempts.run(script, "sequence", steps=8, until=4)
    assert attempts.run(script, "linear", steps=8) == script(laststep.join, "linear", steps=8)[4:]


def test_a_rate_that_is_a_tensor_is_edited_in_place(tmp_path):
    attempts, rate = Attempts(tmp_path), torch.tensor(0.25)
    attempts.run(script, "none", lr=torch.tensor(0.5), until=2)
    used = attempts.run(script, "none", lr=rate, each_step=lambda _: rate.mul_(2))
    assert [each[0] for each in used] == [0.25, 0.5]


def test_an_edited_default_reaches_a_group_that_the_run_has_added(tmp_path):
    def adding(join, decay):
        net = nn.Linear(1, 1)
        groups = [{"params": [net.bias], "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, weight_decay=decay)
        for step in join(State(model=net, optimizer=optimizer)).steps(4):
            if step == 1:
                optimizer.add_param_group({"params": [net.weight]})
        return [group["weight_decay"] for group in optimizer.param_groups]

    attempts = Attempts(tmp_path)
    attempts.run(adding, 0.1, until=2)
    assert attempts.run(adding, 0.2) == [0.0, 0.2]
    assert "weight_decay of group 1 from 0.1 to 0.2" in attempts.edits[0]


def test_a_sparse_tensor_that_was_drawn_with_other_seeds_is_the_checkpoints(tmp_path):
    def projecting(join, seed):
        torch.manual_seed(seed)
        net = nn.Linear(1, 1)
        net.projection = torch.randn(2, 2).to_sparse()
        for _ in join(State(model=net)).steps(4):
            pass
        return net.projection.to_dense().tolist()

    attempts = Attempts(tmp_path)
    attempts.run(projecting, 1, until=2)
    assert attempts.run(projecting, 2) == projecting(laststep.join, 1)


def halve(key):
    return lambda group: group.update({key: group[key] / 2})


@pytest.mark.parametrize("form", [float, torch.tensor, lambda rate: torch.tensor([rate])])
def test_a_rate_that_the_loop_has_lowered_keeps_its_factor(tmp_path, form):
    attempts = Attempts(tmp_path)
    attempts.run(script, "none", lr=form(1.0), each_step=halve("lr"), until=2)
    assert attempts.run(script, "none", lr=form(8.0), each_step=halve("lr"))[0][0] == 2.0
    assert "goes on at 2, not at 0.25" in attempts.edits[0]


def test_a_scheduler_that_follows_a_metric_keeps_its_history_and_takes_new_settings(tmp_path):
    def plateau(join, lr, patience):
        net = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=lr)
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience)
        for _ in join(State(model=net, optimizer=optimizer, scheduler=scheduler)).steps(6):
            scheduler.step(1.0)
        return optimizer.param_groups[0]["lr"], scheduler.num_bad_epochs

    attempts = Attempts(tmp_path)
    attempts.run(plateau, 1.0, 0, until=3)
    assert attempts.run(plateau, 4.0, 9) == (1.0, 3)


@pytest.mark.parametrize(
    ("schedule", "before", "edit", "message"),
    [
        (
            "none",
            {"decay": 0.4, "each_step": halve("weight_decay")},
            {"decay": 0.2},
            r"weight_decay from 0.4 to 0.2.*the run has moved it to 0.05",
        ),
        ("none", {}, {"amsgrad": True}, "amsgrad from False to True.*lacks the state"),
        ("cycle", {"steps": 9}, {"steps": 1}, "total_steps from 10 to 2.*fails before step 3"),
    ],
)
def test_an_edit_with_no_clear_meaning_is_refused(tmp_path, schedule, before, edit, message):
    attempts = Attempts(tmp_path)
    attempts.run(script, schedule, until=3, **before)
    with pytest.raises(laststep.UsageError, match=message):
        attempts.run(script, schedule, **before | edit)


def test_an_edited_attribute_of_the_model_takes_effect(tmp_path):
    def model_script(join, rate, frozen, theta):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(1, 1).requires_grad_(not frozen), nn.Dropout(rate))
        net.register_buffer("angles", theta * torch.ones(2), persistent=False)
        for _ in join(State(model=net)).steps(3):
            pass
        return net[1].p, net[0].weight.requires_grad, net.angles.tolist()

    attempts = Attempts(tmp_path)
    attempts.run(model_script, 0.1, False, 1.0, until=2)
    assert attempts.run(model_script, 0.3, True, 2.0) == (0.3, False, [2, 2])
    assert "model: the script changed" in attempts.edits[0]


def test_a_setting_in_a_dict_follows_the_command_line_and_an_id_is_restored(tmp_path, monkeypatch):
    seen = []

    def with_config(join, *arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        config = {"clip": float(arguments[1]), "id": uuid.uuid4().hex, "began": time.time()}
        config |= {"count": 0} | ({"new": 1} if len(arguments) > 2 else {})
        job = join(State(config=config))
        seen.append(dict(config))
        for _ in job.steps(3):
            config["count"] += 1

    attempts = Attempts(tmp_path)
    attempts.run(with_config, "--clip", "0.517", until=2)
    attempts.run(with_config, "--clip", "3.17e-2", "--new")
    assert seen[1] == seen[0] | {"clip": 0.0317, "count": 2, "new": 1}
    assert "clip from 0.517 to 0.0317" in attempts.edits[0]


def test_a_checkpoint_that_does_not_record_what_was_built_says_that_its_values_are_kept(caplog):
    items = fixture_items()
    items["optimizer"].param_groups[0]["momentum"] = 0.9
    state = State(**items)
    laststep.join(state)
    state.load(checkpoint_at(FIXTURE, writers=2))
    assert items["optimizer"].param_groups[0]["momentum"] == 0.5
    assert "may have changed momentum from 0.5 to 0.9" in caplog.text


def test_random_integers_are_restored_though_the_command_has_those_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--epochs", "1", "--workers", "2"])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def drawing(join, order):
        split = {"fold": order[0]}
        for _ in join(State(order=order, split=split)).steps(2):
            pass
        return order, split["fold"]

    attempts = Attempts(tmp_path)
    attempts.run(drawing, [2, 1, 987], until=1)
    assert attempts.run(drawing, [1, 987, 2]) == ([2, 1, 987], 2)


@pytest.mark.parametrize("source", ["argument", "variable"])
def test_an_integer_in_a_dict_follows_its_argument_or_its_variable(tmp_path, monkeypatch, source):
    def configured(join, patience):
        if source == "argument":
            monkeypatch.setattr(sys, "argv", ["train.py", f"--wait={patience}"])
        else:
            monkeypatch.setenv("TRAIN_PATIENCE", str(patience))
        config = {"patience": patience}
        for _ in join(State(config=config)).steps(2):
            pass
        return config["patience"]

    attempts = Attempts(tmp_path)
    attempts.run(configured, 3, until=1)
    assert attempts.run(configured, 5) == 5


def test_a_list_that_the_script_builds_longer_now_is_restored(tmp_path):
    def consuming(join, count):
        queue = list(range(count))
        for _ in join(State(queue=queue)).steps(2):
            queue.pop()
        return queue

    attempts = Attempts(tmp_path)
    attempts.run(consuming, 3, until=1)
    assert attempts.run(consuming, 5) == [0]
