"""Common patterns in scripts for both Trainers end exactly after a resume, or are refused."""

import copy
import datetime
import itertools
import random

import lightning
import numpy
import pytest
import torch
import transformers
from lightning.pytorch import callbacks
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, Subset

from laststep import UsageError
from tests.frameworks.lightning_fits import Fits, Net, numbers, weights
from tests.frameworks.trainers import Jobs, Small, build, gpt2, passages

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class WarmsUp(lr_scheduler.LRScheduler):
    """Holds another scheduler, which takes over after the first step."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 1:
            self.after.step()
        self._last_lr = self.after.get_last_lr()


def scheduled(schedule):
    def optimizers(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        return optimizer, schedule(optimizer)

    return {"optimizers": optimizers}


def tied_and_strided():
    model = Small()
    model.body.weight = model.head.weight = torch.nn.Parameter(torch.randn(4, 16).T)
    return model


def ignoring_a_trained_weight():
    model = gpt2()
    model._keys_to_ignore_on_save = ["transformer.wpe.weight"]
    return model


class LogsTensors(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self.log({"part": loss, "count": numpy.float32(1)})
        return loss


class Configured(Small):
    def __init__(self):
        super().__init__()
        self.config = transformers.PretrainedConfig(penalty=1.0)

    def forward(self, input_ids, labels=None):
        result = super().forward(input_ids, input_ids)
        return result | {"loss": result["loss"] + self.config.penalty * result["logits"].mean()}


class GrowingPenalty:
    calls = 0

    def __call__(self, outputs, labels, num_items_in_batch):
        self.calls += 1
        return outputs["loss"] + self.calls * outputs["logits"].square().mean()


def with_growing_penalty(*args, **kwargs):
    return transformers.Trainer(*args, compute_loss_func=GrowingPenalty(), **kwargs)


class Rows(Dataset):
    def __init__(self, rows=None):
        self.rows, self.backwards = rows or passages(10), False
        self.order = numpy.arange(len(self.rows))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[self.order[-1 - index if self.backwards else index]]

    def shuffle(self):
        random.shuffle(self.rows)
        numpy.random.shuffle(self.order)

    def turn(self):
        self.backwards = not self.backwards

    def extend(self):
        self.rows.append(random.choice(self.rows))
        self.order = numpy.arange(len(self.rows))

    def resample(self):
        self.rows = random.choices(self.rows, k=len(self.rows))


def on(event, action):
    def hook(self, args, state, control, train_dataloader, **_):
        action(train_dataloader.dataset)

    return [type("Hook", (transformers.TrainerCallback,), {event: hook})]


class EndsPenalty(transformers.TrainerCallback):
    def on_epoch_end(self, args, state, control, model, **_):
        model.config.penalty = 0.0


class AveragesLater(transformers.TrainerCallback):
    average = None

    def on_step_end(self, args, state, control, model, **_):
        self.average = self.average or copy.deepcopy(model.head)
        self.average.weight.data.lerp_(model.head.weight.data, 0.3)

    def on_train_end(self, args, state, control, model, **_):
        model.head.load_state_dict(self.average.state_dict())


WORKERS = {"dataloader_num_workers": 1}
TRAINER = {
    "computes its rate with NumPy": scheduled(
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: numpy.cos(step / 9))
    ),
    "has a scheduler within a scheduler": scheduled(WarmsUp),
    "has float32 state for bfloat16 weights": {
        "model": lambda: Small().bfloat16(),
        "optim": "adafactor",
    },
    "ties weights in a plain module": {"model": tied_and_strided},
    "trains a weight that is ignored on save": {"model": ignoring_a_trained_weight},
    "logs tensors": {"kind": LogsTensors},
    "has a loss with a state": {"model": Configured, "kind": with_growing_penalty},
    "changes the model's config": {"model": Configured, "callbacks": [EndsPenalty]},
    "makes its average in a step": {"callbacks": [AveragesLater]},
    "shuffles its dataset in place": {
        "data": Rows,
        "callbacks": on("on_epoch_begin", Rows.shuffle),
    },
    "resamples after an epoch": {"data": Rows, "callbacks": on("on_epoch_end", Rows.resample)},
    "sets a flag of its dataset": {"data": Rows, "callbacks": on("on_step_end", Rows.turn)},
    "shuffles after workers have copied": {
        "data": Rows,
        "callbacks": on("on_step_end", Rows.shuffle),
        **WORKERS,
    },
    "shuffles after persistent workers have copied": {
        "data": Rows,
        "callbacks": on("on_epoch_end", Rows.shuffle),
        "dataloader_persistent_workers": True,
        **WORKERS,
    },
}


def parameters(trainer):
    return [each.tolist() for each in trainer.model.parameters()]


def warnings_in(caplog):
    return [each.message for each in caplog.records if each.name == "laststep"]


@pytest.mark.slow
@pytest.mark.parametrize("options", TRAINER.values(), ids=TRAINER)
def test_the_trainer_resumes_exactly_in_a_script_that(tmp_path, caplog, options):
    Jobs(tmp_path).check_resumes([2, 3, 4], result=parameters, **{"model": Small} | options)
    assert not warnings_in(caplog)


def test_the_trainer_refuses_a_callbacks_iterator_and_layerwise_optimizers(tmp_path):
    class Replays(transformers.TrainerCallback):
        def __init__(self):
            self.batches = itertools.cycle(numbers())

    with pytest.raises(UsageError, match=r"Replays\.batches is an iterator"):
        Jobs(tmp_path)(build(tmp_path, model=Small, callbacks=[Replays]))
    with pytest.raises(UsageError, match=r"use galore_adamw$"):
        Jobs(tmp_path)(build(tmp_path, model=Small, optim="galore_adamw_layerwise"))


class Nested(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": WarmsUp(optimizer), "interval": "step"}]


class Halved(Net):
    def __init__(self):
        super().__init__()
        self.make_optimizer = lambda each: transformers.Adafactor(each, 0.3, relative_step=False)
        self.bfloat16()

    def loss(self, batch):
        return self.head(self.backbone(batch.bfloat16()[:, None])).square().mean()


class Meter:
    def __init__(self, module):
        self.bias, self.total = module.head.bias, 0.0


class Metered(Net):
    def on_train_epoch_start(self):
        self.meter = Meter(self)

    def training_step(self, batch):
        self.meter.total += self.meter.bias.item()
        return self.loss(batch + self.meter.total)


class Shuffles(Net):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.shuffle()


class Extends(Net):
    def on_train_epoch_start(self):
        self.began = datetime.datetime.now()
        self.trainer.train_dataloader.dataset.extend()

    def on_train_epoch_end(self):
        assert self.began <= datetime.datetime.now()


class Pool(lightning.LightningDataModule):
    def setup(self, stage):
        self.everything = Rows(list(range(99)))
        self.chosen = Subset(self.everything, range(4))

    def train_dataloader(self):
        return DataLoader(self.chosen, 2)


class Chooses(Net):
    def on_train_epoch_end(self):
        pool = self.trainer.datamodule
        pool.chosen = Subset(pool.everything, random.sample(range(99), 4))


class Normalized(Net):
    def __init__(self):
        super().__init__()
        self.backbone.append(torch.nn.BatchNorm1d(4))


LIGHTNING = {
    "has a scheduler within a scheduler": lambda: {"model": Nested()},
    "has float32 state for bfloat16 weights": lambda: {"model": Halved()},
    "makes a meter for each epoch": lambda: {"model": Metered()},
    "shuffles its dataset in place": lambda: {
        "model": Shuffles(),
        "train": DataLoader(Rows(list(range(6))), 2),
    },
    "notes the time and adds to its dataset": lambda: {
        "model": Extends(),
        "train": DataLoader(Rows(list(range(4))), 2, shuffle=True),
    },
    "chooses another subset for each epoch": lambda: {
        "model": Chooses(),
        "train": None,
        "datamodule": Pool(),
        "reload_dataloaders_every_n_epochs": 1,
    },
    "averages a module with batch normalization": lambda: {
        "model": Normalized(),
        "callbacks": [callbacks.StochasticWeightAveraging(0.01, 2)],
        "train": numbers(4),
        "max_epochs": 3,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("script", LIGHTNING.values(), ids=LIGHTNING)
def test_lightning_resumes_exactly_in_a_script_that(tmp_path, caplog, script):
    Fits(tmp_path).assert_exact(script)
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [(lambda: iter(numbers()), "is an iterator"), (lambda: lambda: 0, "in on_train_start as well")],
)
def test_lightning_refuses_what_a_resume_within_the_epoch_would_lack(tmp_path, make, complaint):
    class Makes(Net):
        def on_train_epoch_start(self):
            self.helper = make()

    with pytest.raises(UsageError, match=rf"module\.helper.*{complaint}"):
        Fits(tmp_path).in_job(lambda: {"model": Makes()})


def averaged(epochs=1):
    return {"callbacks": [callbacks.EMAWeightAveraging(decay=0.5)], "max_epochs": epochs}


def test_more_epochs_go_on_from_the_last_weights_and_not_from_their_average(tmp_path):
    fits = Fits(tmp_path)
    ended_twice = fits.in_job(averaged, fits.in_job(averaged).saves[-1])
    assert weights(ended_twice) == weights(fits.plain(averaged))
    longer = fits.in_job(averaged, fits.in_job(averaged).saves[-1], epochs=2)
    assert weights(longer) == weights(fits.plain(averaged, epochs=2))


def test_more_epochs_are_refused_if_the_replaced_weights_were_too_large_to_keep(
    tmp_path, monkeypatch
):
    class Zeroes(Net):
        def on_train_end(self):
            self.head.bias.data.zero_()

    def script(epochs=1):
        return {"model": Zeroes(), "max_epochs": epochs}

    monkeypatch.setattr("laststep.lightning._model.last_weights.MAX_COPIED_BYTES", 0)
    fits = Fits(tmp_path)
    with pytest.raises(UsageError, match=r"on_train_end replaced head\.bias"):
        fits.in_job(script, fits.in_job(script).saves[-1], epochs=2)
