"""A script is edited, and resumes a checkpoint of the Trainer from before the edit."""

import shutil

import pytest
import torch
import transformers

from laststep import UsageError
from laststep.torch import State
from tests.frameworks import trainers
from tests.frameworks.trainers import SEEN, Jobs, Small, Stream


class Settings(transformers.TrainerCallback):
    """Notes the settings with which each step is taken, outside of what a job would save."""

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        group = optimizer.param_groups[0]
        STEPS[state.global_step + 1] = [group[key] for key in ("lr", "weight_decay", "betas")]


STEPS = {}


def build(output, **options):
    STEPS.clear()
    return trainers.build(output, **{"model": Small, "callbacks": [Settings]} | options)


@pytest.fixture
def train(tmp_path):
    return Jobs(tmp_path)


@pytest.mark.parametrize(
    ("edit", "event"),
    [
        ({"learning_rate": 0.001}, "0.001"),
        ({"weight_decay": 0.1}, "weight_decay"),
        ({"adam_beta1": 0.5}, "betas"),
        ({"warmup_steps": 4}, "warmup_steps: was 0 and is now 4"),
        ({"lr_scheduler_type": "cosine"}, "lr_scheduler_type: was linear and is now cosine"),
        ({"max_steps": 4}, "max_steps: was -1 and is now 4"),
        ({"num_train_epochs": 3}, "num_train_epochs: was 2 and is now 3"),
    ],
)
def test_the_next_step_has_the_settings_of_the_edited_script(tmp_path, train, caplog, edit, event):
    build(tmp_path, **edit).train()
    wanted = {step: settings for step, settings in STEPS.items() if step > 2}
    save = train(build(tmp_path), stop_at=3).saves[1]
    job = train(build(tmp_path, **edit), save)
    assert wanted == STEPS and event in caplog.text
    caplog.clear()
    train(build(tmp_path, **edit), job.saves[0])
    assert STEPS[4] == wanted[4] and not [
        each for each in caplog.records if each.name == "laststep"
    ]


def test_a_finished_run_with_more_steps_trains_them_on_the_longer_schedule(tmp_path, train):
    ended = train(build(tmp_path, max_steps=2)).saves[-1]
    train(build(tmp_path, max_steps=4), ended)
    assert {step: settings[0] for step, settings in STEPS.items()} == {3: 0.025, 4: 0.0125}


def test_more_steps_than_the_scripts_own_schedule_has_are_refused(tmp_path, train):
    def optimizers(model):
        optimizer = torch.optim.AdamW(model.parameters())
        return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 0, 2)

    ended = train(build(tmp_path, max_steps=2, optimizers=optimizers)).saves[-1]
    with pytest.raises(UsageError, match="learning rate to 0: make the scheduler longer"):
        train(build(tmp_path, max_steps=4, optimizers=optimizers), ended)


def test_new_intervals_take_effect(tmp_path, train, caplog):
    def every(steps):
        names = ("logging_steps", "eval_steps", "save_steps")
        return {"eval_strategy": "steps", "save_strategy": "steps"} | dict.fromkeys(names, steps)

    save = train(build(tmp_path / "before", **every(2)), stop_at=2).saves[0]
    train(trainer := build(tmp_path / "after", **every(3)), save)
    for name in ("loss", "eval_loss"):
        assert [each["step"] for each in trainer.state.log_history if name in each] == [3, 6]
    assert sorted(each.name for each in (tmp_path / "after").iterdir()) == [
        "checkpoint-3",
        "checkpoint-6",
    ]
    assert "eval_steps: was 2 and is now 3" in caplog.text


JUDGED = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}


def test_a_callbacks_new_argument_takes_effect_and_its_count_goes_on(tmp_path, train, caplog):
    options = JUDGED | {"restore_callback_states_from_checkpoint": True}
    save = train(build(tmp_path, patience=2, **options)).saves[1]
    assert train(build(tmp_path, patience=4, **options), save).step == 5
    assert "early_stopping_patience: was 2 and is now 4" in caplog.text


def frozen_body():
    model = Small()
    model.body.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("both", "edit", "message"),
    [
        ({}, {"seed": 1}, "seed was 42 and is now 1"),
        ({}, {"optim": "sgd"}, "optim was adamw.* and is now sgd"),
        ({}, {"model": frozen_body}, r"other parameters .*body\.weight"),
        (JUDGED, {"metric_for_best_model": "loss"}, "metric_for_best_model was score"),
        (JUDGED, {"lr_scheduler_type": "reduce_lr_on_plateau"}, "ReduceLROnPlateau"),
        (
            {"auto_find_batch_size": True},
            {"per_device_train_batch_size": 1},
            "per_device_train_batch_size was 2",
        ),
    ],
)
def test_an_edit_with_no_clear_meaning_is_refused_by_name(tmp_path, train, both, edit, message):
    save = train(build(tmp_path, **both), stop_at=2).saves[0]
    with pytest.raises(UsageError, match=f"{message}.*another checkpoint.path"):
        train(build(tmp_path, **both | edit), save)
    assert not SEEN


FIRST_RELEASE = (
    "epoch steps_per_epoch stopped_early finished seconds unlogged_loss logged_loss logged_step "
    "first_step flos ddp best output"
)


def as_first_released(checkpoint):
    """Leaves in the checkpoint only what laststep 0.1 wrote."""
    State(progress=(progress := {})).load(checkpoint)
    kept = {name: progress[name] for name in FIRST_RELEASE.split()}
    shutil.rmtree(checkpoint.directory / "rank-00000")
    State(progress=kept).save(checkpoint).result()
    return checkpoint


@pytest.mark.parametrize("options", [trainers.by_length(), {"data": Stream, "max_steps": 6}])
def test_a_checkpoint_of_the_first_release_resumes_exactly(tmp_path, train, options):
    save = as_first_released(train(calm := build(tmp_path, **options)).saves[3])
    for _ in range(2):
        save = train(resumed := build(tmp_path, **options), save).saves[0]
        assert trainers.outcome(resumed) == trainers.outcome(calm)


def test_edits_take_effect_over_a_checkpoint_of_the_first_release(tmp_path, train):
    ended = as_first_released(train(build(tmp_path, max_steps=2)).saves[-1])
    edits = {"max_steps": 4, "learning_rate": 0.5, "weight_decay": 0.1, "callbacks": []}
    train(trainer := build(tmp_path, logging_steps=1, **edits), ended)
    rates = [each.get("learning_rate") for each in trainer.state.log_history]
    assert rates[1:3] == [0.25, 0.125] and trainer.optimizer.param_groups[0]["weight_decay"] == 0.1
