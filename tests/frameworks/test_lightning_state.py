"""What a fit changes in its module, optimizers and callbacks survives, and edits take effect."""

import copy
import math

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.optim import lr_scheduler

from laststep import UsageError
from tests.frameworks.lightning_fits import Fits, Net, numbers, weights


@pytest.fixture
def fits(tmp_path):
    return Fits(tmp_path)


class Unfreezes(Net):
    def __init__(self):
        super().__init__()
        self.backbone.requires_grad_(False).eval()

    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.backbone.requires_grad_(True).train()
            group = {"params": self.backbone.parameters(), "lr": 0.01}
            self.trainer.optimizers[0].add_param_group(group)


class Counts(Net):
    def __init__(self):
        super().__init__()
        self.count, self.losses, self.mean = 0, [], torchmetrics.MeanMetric()
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def training_step(self, batch, index):
        self.count += 1
        self.scale *= 0.9
        loss = self.loss(batch) * self.scale / self.count
        self.losses.append(loss.detach())
        self.mean.update(loss.detach())
        if index == 0:
            self.log("first", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        first = self.trainer.callback_metrics["first"]
        self.scale += self.mean.compute() + sum(self.losses) + first
        self.mean.reset()
        self.losses.clear()


class KeepsGradients(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers()[: 2 if index == 2 else 1]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [self.make_optimizer(part.parameters()) for part in (self.head, self.backbone)]


class StartsUp(Net):
    def on_fit_start(self):
        self.head.weight.data.fill_(0.5)

    def on_train_start(self):
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)
        self.first_bias = self.head.bias.detach().clone()
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.05

    def training_step(self, batch):
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        return (
            self.loss(batch) + (self.head.bias - self.first_bias - self.teacher.bias).square().sum()
        )


class Switches(Net):
    is_late = False

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.is_late = True
            self.trainer.strategy.setup_optimizers(self.trainer)
            self.trainer.gradient_clip_val = 0.01

    def configure_optimizers(self):
        if self.is_late:
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return super().configure_optimizers()


class Averages(lightning.Callback):
    """Has no `state_dict`."""

    def on_fit_start(self, trainer, module):
        self.average, self.updates = copy.deepcopy(module.head).requires_grad_(False), 0

    def on_train_batch_end(self, trainer, module, *_):
        self.updates += 1
        self.average.weight.lerp_(module.head.weight.detach(), 1 / self.updates)

    def on_train_end(self, trainer, module):
        module.head.load_state_dict(self.average.state_dict())


class AveragesLater(Averages):
    def on_fit_start(self, trainer, module):
        self.average = None

    def on_train_batch_start(self, trainer, module, *_):
        if self.average is None:
            super().on_fit_start(trainer, module)


class Anneals(lightning.LightningDataModule):
    """Has no `state_dict`."""

    def __init__(self):
        super().__init__()
        self.batches = 0

    def train_dataloader(self):
        return numbers()

    def on_after_batch_transfer(self, batch, _):
        self.batches += 1
        return batch + self.batches


SCRIPTS = {
    "unfreezes a layer and adds a group": lambda: {"model": Unfreezes()},
    "fine-tunes a backbone": lambda: {
        "callbacks": [callbacks.BackboneFinetuning(1)],
        "max_epochs": 3,
        "train": numbers(4),
    },
    "keeps attributes, buffers and metrics": lambda: {"model": Counts()},
    "keeps gradients across another optimizer's update": lambda: {"model": KeepsGradients()},
    "initializes things in its start-up hooks": lambda: {"model": StartsUp()},
    "switches its optimizer": lambda: {"model": Switches()},
    "averages in a callback": lambda: {"callbacks": [Averages()]},
    "makes its average in a step": lambda: {"callbacks": [AveragesLater()]},
    "counts in a data module": lambda: {"train": None, "datamodule": Anneals()},
    "uses StochasticWeightAveraging": lambda: {
        "callbacks": [callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=3)],
        "max_epochs": 4,
        "train": numbers(4),
    },
    "uses EMAWeightAveraging": lambda: {"callbacks": [callbacks.EMAWeightAveraging(decay=0.5)]},
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_each_step_resumes_exactly_in_a_script_that(fits, script, caplog):
    calm = fits.assert_exact(script)
    twice = fits.in_job(script, fits.in_job(script, calm.saves[1]).saves[1])
    assert weights(twice) == weights(calm)
    assert not [each.message for each in caplog.records if each.name == "laststep"]


def test_a_finished_run_gives_the_code_after_it_the_attributes(fits):
    ended = fits.in_job(lambda: {"model": Counts()}).saves[-1]
    assert fits.in_job(lambda: {"model": Counts()}, ended).lightning_module.count == 6


class Cosine(Net):
    def training_step(self, batch):
        group = self.trainer.optimizers[0].param_groups[0]
        self.trainer.used = [
            *getattr(self.trainer, "used", ()),
            (group["lr"], group["weight_decay"]),
        ]
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def cosine(steps=4, **settings):
    return {"model": Cosine(**settings), "max_steps": steps, "max_epochs": None}


def test_a_finished_run_trains_more_steps_on_the_edited_schedule(fits, caplog):
    edited = fits.in_job(cosine, fits.in_job(cosine).saves[-1], steps=8, lr=0.001, decay=0.1)
    rates = [0.001 * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(4, 8)]
    assert [rate for rate, _ in edited.used] == pytest.approx(rates)
    assert {decay for _, decay in edited.used} == {0.1}
    for change in ("lr of group 0 from 0.1 to 0.001", "T_max from 4 to 8", "max_steps from 4 to 8"):
        assert change in caplog.text
    caplog.clear()
    again = fits.in_job(cosine, edited.saves[0], steps=8, lr=0.001, decay=0.1)
    assert again.used == edited.used[1:]
    assert "the script changed" not in caplog.text


def test_more_epochs_are_not_trained_at_the_rate_that_a_lambda_had_ended_on(fits):
    class Linear(Cosine):
        def configure_optimizers(self):
            self.total = self.trainer.estimated_stepping_batches
            optimizer = self.make_optimizer(self.parameters())
            scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / self.total)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def script(epochs):
        return {"model": Linear(), "max_epochs": epochs}

    edited = fits.in_job(script, fits.in_job(script, epochs=1).saves[-1], epochs=2)
    assert [rate for rate, _ in edited.used] == pytest.approx([0.1 * n / 6 for n in (3, 2, 1)])


def test_a_total_that_a_hook_derives_follows_the_edit(fits, caplog):
    class Decays(lightning.Callback):
        def on_fit_start(self, trainer, _):
            self.total = trainer.estimated_stepping_batches

        def on_train_batch_start(self, trainer, *_):
            trainer.optimizers[0].param_groups[0]["lr"] = 1 - trainer.global_step / self.total

    def script(epochs):
        return {"callbacks": [Decays()], "max_epochs": epochs}

    edited = fits.in_job(script, fits.in_job(script, epochs=1).saves[-1], epochs=2)
    assert edited.optimizers[0].param_groups[0]["lr"] == 1 - 5 / 6
    assert "sets total to 6, not 3" in caplog.text


def test_an_error_while_lightning_gathers_its_state_is_raised_not_returned(fits):
    class Fails(Net):
        def on_save_checkpoint(self, checkpoint):
            raise MemoryError

    with pytest.raises(MemoryError):
        fits.in_job(lambda: {"model": Fails()}, tolerant=True)


def test_more_patience_continues_a_run_that_ran_out_of_it(fits, caplog):
    class Worsens(Net):
        def on_train_epoch_end(self):
            self.log("score", float(self.current_epoch))

    def script(patience):
        stopper = callbacks.EarlyStopping("score", patience=patience)
        stoppers = [stopper] if patience else []
        return {"model": Worsens(), "callbacks": stoppers, "max_epochs": 9, "train": numbers(2)}

    stopped = fits.in_job(script, patience=1).saves[-1]
    assert fits.in_job(script, stopped, patience=1).global_step == 2
    assert fits.in_job(script, stopped, patience=3).global_step == 4
    assert "patience for score from 1 to 3" in caplog.text
    assert fits.in_job(script, stopped, patience=0).global_step == 9
    assert "removed patience for score, which had stopped the run" in caplog.text


def test_a_run_that_ran_out_of_time_goes_on_without_max_time(fits):
    def script(**limit):
        return {"max_epochs": 2, "train": numbers(2), **limit}

    stopped = fits.in_job(script, max_time={"microseconds": 1}).saves[-1]
    assert fits.in_job(script, stopped, max_time={"microseconds": 1}).global_step < 2
    assert fits.in_job(script, stopped).global_step == 2


def test_an_edited_argument_in_a_callbacks_own_state_takes_effect(fits, caplog, monkeypatch):
    class Decays(lightning.Callback):
        def __init__(self, decay):
            self.decay = decay

        def state_dict(self):
            return {"decay": self.decay}

        def load_state_dict(self, state):
            self.decay = state["decay"]

    save = fits.in_job(lambda: {"callbacks": [Decays(0.5)]}).saves[0]
    monkeypatch.setattr("sys.argv", ["train.py", "--decay", "0.75"])
    edited = Decays(0.75)
    fits.in_job(lambda: {"callbacks": [edited]}, save)
    assert edited.decay == 0.75
    assert "decay from 0.5 to 0.75" in caplog.text


def test_an_edit_of_what_the_run_has_replaced_is_refused(fits):
    def script(lr=0.1, clip=None):
        return {"model": Switches(lr), "gradient_clip_val": clip}

    save = fits.in_job(script).saves[3]
    with pytest.raises(UsageError, match="has since replaced that optimizer"):
        fits.in_job(script, save, lr=0.2)
    with pytest.raises(UsageError, match=r"gradient_clip_val from None to 1.0.* set it to 0.01"):
        fits.in_job(script, save, clip=1.0)


def test_a_module_that_grows_in_its_first_step_is_refused_at_its_first_start(fits):
    class Grows(Net):
        def on_train_batch_start(self, *_):
            self.extra = nn.Linear(1, 1)

    with pytest.raises(UsageError, match=r"first step added extra.bias .* Create it in __init__"):
        fits.in_job(lambda: {"model": Grows()})


def test_what_cannot_be_resumed_is_refused(fits):
    class Unknown(lightning.pytorch.strategies.ParallelStrategy):
        root_device = torch.device("cpu")
        model_to_device = reduce = barrier = lambda *_: None
        broadcast = lambda _, value: value  # noqa: E731

    with pytest.raises(UsageError, match="ModelPruning's masks"):
        fits.in_job(lambda: {"callbacks": [callbacks.ModelPruning("l1_unstructured")]})
    with pytest.raises(UsageError, match="cannot resume a Unknown exactly: use strategy='ddp'"):
        fits.in_job(lambda: {"strategy": Unknown()})


def test_validation_by_the_clock_waits_only_for_the_rest_of_its_interval(fits, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    class Timed(Net):
        def on_train_batch_start(self, *_):
            clock[0] += 1

        def validation_step(self, batch):
            self.trainer.seen.append(f"validation at {self.global_step}")

    options = {"val_check_interval": {"seconds": 4}, "check_val_every_n_epoch": None}
    calm = fits.assert_exact(lambda: {"model": Timed(), "val": numbers(2), **options}, slice(1, 2))
    assert "validation at 4" in calm.seen
