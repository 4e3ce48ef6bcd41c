"""What a model, a callback or a subclass of the Trainer changes during the run survives."""

import copy
import errno
from pathlib import Path

import pytest
import torch
import transformers

from laststep import UsageError
from tests.frameworks.every_step import digest
from tests.frameworks.trainers import Jobs, Small, build, outcome


@pytest.fixture
def train(tmp_path):
    return Jobs(tmp_path)


class Counting(Small):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("mean", torch.zeros(()), persistent=False)

    def forward(self, input_ids, labels):
        result = super().forward(input_ids, labels)
        self.calls += 1
        self.mean.lerp_(result["loss"].detach(), 0.5)
        return result | {"loss": result["loss"] * self.mean.item() / self.calls}


def frozen_body():
    model = Small()
    model.body.requires_grad_(False)
    return model


class FreezesAtFirst(transformers.TrainerCallback):
    def __init__(self):
        self.frozen = False

    def on_train_begin(self, args, state, control, model, **_):
        model.body.requires_grad_(False)
        self.frozen = True

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2:
            model.body.requires_grad_(True)
            self.frozen = False
        model.dropout.p = 0.5 if self.frozen else model.dropout.p * 0.9


class AddsGroup(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, optimizer, lr_scheduler, **_):
        if state.epoch == 1:
            model.body.requires_grad_(True)
            optimizer.add_param_group({"params": [model.body.weight], "lr": 0.01})
            lr_scheduler.base_lrs.append(0.01)
            lr_scheduler.lr_lambdas.append(self.schedule(lr_scheduler))

    def schedule(self, scheduler):
        return scheduler.lr_lambdas[0]


class PrunesEachEpoch(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.epochs = 0
        model.head.bias.data.zero_()

    def on_epoch_begin(self, args, state, control, model, **_):
        self.epochs += 1
        args.max_grad_norm /= 10
        model.head.weight.data.mul_(torch.rand(16, 4) > 0.1 * self.epochs)


class Averages(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.average = copy.deepcopy(model)

    def on_step_end(self, args, state, control, model, **_):
        for mean, weight in zip(self.average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.3)

    def on_train_end(self, args, state, control, model, **_):
        model.load_state_dict(self.average.state_dict())


class LearnsItsWeighting(transformers.Trainer):
    """Has a counter, and a parameter with an optimizer of its own."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.epoch = 0
        self.weighting = torch.nn.Linear(1, 1)
        self.second = torch.optim.Adam(self.weighting.parameters(), lr=0.1)

    def compute_loss(self, model, inputs, *args, **kwargs):
        self.epoch += 1
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        weight = self.weighting(torch.ones(1)).squeeze()
        (weight - loss.detach()).square().backward()
        self.second.step()
        self.second.zero_grad()
        return loss * weight.item() / self.epoch


SCRIPTS = {
    "a counter and a buffer that is not persistent": {"model": Counting},
    "frozen layers and a dropout rate": {"model": Small, "callbacks": [FreezesAtFirst]},
    "a parameter group": {"model": frozen_body, "callbacks": [AddsGroup]},
    "weights and arguments, as an epoch begins": {"model": Small, "callbacks": [PrunesEachEpoch]},
    "a callback's average of the weights": {"model": Small, "callbacks": [Averages]},
    "a subclass's attributes": {"model": Small, "kind": LearnsItsWeighting},
}


@pytest.mark.parametrize("options", SCRIPTS.values(), ids=SCRIPTS)
def test_what_the_run_changes_survives_every_resume(train, caplog, options):
    train.check_resumes(**options)
    assert not [each.message for each in caplog.records if each.name == "laststep"]


def test_a_schedule_that_a_checkpoint_cannot_hold_is_refused_as_it_is_added(tmp_path, train):
    class AddsSchedule(AddsGroup):
        def schedule(self, scheduler):
            return lambda step: 1.0

    with pytest.raises(UsageError, match="reuse one of its lr_lambdas"):
        train(build(tmp_path, model=frozen_body, callbacks=[AddsSchedule]))


HIDDEN = {}


class KeepsAFile(transformers.Trainer):
    """Keeps state where only its own methods know to look."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        HIDDEN["batches"] = 0

    def training_step(self, *args, **kwargs):
        HIDDEN["batches"] += 1
        return super().training_step(*args, **kwargs) + HIDDEN["batches"]

    def _save_checkpoint(self, model, trial):
        self.save_the_usual(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        folder.mkdir(exist_ok=True)
        (folder / "batches").write_text(str(HIDDEN["batches"]))

    def save_the_usual(self, model, trial):
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:  # Transformers 4 calls this in a new run too
            HIDDEN["batches"] = int(Path(checkpoint, "batches").read_text())


class KeepsOnlyAFile(KeepsAFile):
    def save_the_usual(self, model, trial):
        pass


@pytest.mark.parametrize("kind", [KeepsAFile, KeepsOnlyAFile])
def test_what_a_subclass_adds_to_a_checkpoint_is_in_the_jobs(train, kind):
    train.check_resumes([2], model=Small, kind=kind)
    assert not list((train.folder / "output").iterdir())


def test_what_a_subclass_writes_beside_a_checkpoint_is_put_back(tmp_path, train):
    class Notes(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            Path(self.args.output_dir, "step").write_text(str(self.state.global_step))

    save = train(build(tmp_path / "lost", model=Small, kind=Notes, max_steps=2)).saves[0]
    train(build(tmp_path / "new", model=Small, kind=Notes, max_steps=2), save)
    assert (tmp_path / "new/step").read_text() == "1"


def test_a_subclasss_save_leaves_the_best_model_and_the_rotation_alone(train):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    result = lambda each: (outcome(each), each.state.best_model_checkpoint)  # noqa: E731
    train.check_resumes([3], result, model=Small, kind=KeepsAFile, save_total_limit=1, **options)


def test_a_parameter_outside_the_model_survives(train):
    temperatures = []

    def optimizers(model):
        temperatures.append(temperature := torch.nn.Parameter(torch.ones(())))
        model.head.register_forward_hook(lambda _, __, logits: logits * temperature)
        return torch.optim.AdamW([*model.parameters(), temperature], lr=0.1), None

    train.check_resumes([2], model=Small, optimizers=optimizers)
    assert temperatures[0] == temperatures[-1] != 1


def test_a_failed_write_with_no_collective_fails_only_the_save(tmp_path, train, monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, "no space")

    (plain := build(tmp_path, model=Small)).train()
    failures = []
    monkeypatch.setattr(torch, "save", write)
    monkeypatch.setattr(
        "concurrent.futures.Future.result", lambda self: failures.append(self.exception())
    )
    train(trainer := build(tmp_path, model=Small))
    assert [each.errno for each in failures] == [errno.ENOSPC] * 7
    assert digest(trainer.model) == digest(plain.model)
