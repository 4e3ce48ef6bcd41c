import errno
import importlib
import shutil
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader

import laststep.lightning
import laststep.torch
from laststep import UsageError
from laststep_common.protocol.messages import SOCKET_VARIABLE
from tests.frameworks import trainer_jobs
from tests.frameworks.every_step import SavingJob, digest
from tests.frameworks.examples import run_example

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.mark.slow
def test_the_example_on_four_ranks_ends_as_if_undisturbed(tmp_path):
    _, run = trainer_jobs.calm_and_preempted(
        "lightning", tmp_path, args=["--epochs", 3], preempt_at=[9, "14:1"]
    )
    assert [(each["step"], each["reason"]) for each in run.checkpoints()] == [
        (10, "preemption"),  # the end of an epoch
        (15, "preemption"),
        (30, "final"),
    ]
    (calm,), (best,) = ((tmp_path / name / "output").iterdir() for name in ("calm", "preempted"))
    assert best.name == calm.name


@pytest.mark.slow
def test_a_kill_in_a_save_then_a_stop_then_a_run_after_the_end(tmp_path):
    assert "loss" in trainer_jobs.killed_stopped_and_resumed("lightning", tmp_path)


@pytest.mark.slow
def test_steps_that_are_trained_again_after_a_kill_show_no_difference(tmp_path):
    spec = {"workers": 1, "ranksPerWorker": 2, "checkpoint": {"everySteps": 15}}
    args = ["--epochs", 2, "--output", tmp_path / "output"]
    run = run_example("lightning", tmp_path, args=args, spec=spec, preempt_at=[2], kill_at=[24])
    assert (run.summary["attempts"], run.step) == (3, 40)
    assert (run.summary["differences"], run.summary["edits"]) == ([], [])


ROWS = list(torch.linspace(-1, 1, 20).reshape(10, 2))


class Noisy(torch.utils.data.Dataset):
    fetched = 0

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        Noisy.fetched += 1
        return ROWS[index] + torch.rand(2)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (ROWS[index] for index in torch.randperm(len(ROWS)))


class Counting:
    """A loader with a state and no length."""

    used = 0

    def __iter__(self):
        self.used %= 5
        while self.used < 5:
            self.used += 1
            yield ROWS[self.used][None]

    def state_dict(self):
        return {"used": self.used}

    def load_state_dict(self, state):
        self.used = state["used"]


class Model(lightning.LightningModule):
    def __init__(self, path=Path("an/object")):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.Linear(8, 1))
        self.register_buffer("history", torch.zeros(2))

    def training_step(self, batch):
        loss = (self.layers(torch.cat(batch) if type(batch) is list else batch) - 1).square().mean()
        self.log("loss", loss, on_epoch=True, batch_size=1)
        return loss

    def validation_step(self, batch):
        # The first validation stays the best.
        self.log("val_loss", float(self.global_step))

    def on_train_epoch_end(self):
        self.history[0] += self.trainer.callback_metrics["loss_epoch"]

    def on_train_end(self):
        self.history[1] += 1

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss", "strict": False}, decay]


class Sampling(Model):
    """Draws its data whenever Lightning asks for a loader."""

    def train_dataloader(self):
        return DataLoader(list(torch.rand(10, 2)), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(list(torch.rand(2, 2)), 2)

    def validation_step(self, batch):
        super().validation_step(batch)
        if not self.trainer.sanity_checking:  # which some resumes repeat
            self.history[0] += batch.sum()


def shuffled(data=ROWS, **options):
    return lambda: DataLoader(data, 2, shuffle=True, **options)


def fit(output, callbacks=(), data=None, patience=9, saver=None, resume=None, **options):
    torch.manual_seed(0)
    best = ModelCheckpoint(output, **saver or {"monitor": "val_loss"})
    trainer = lightning.Trainer(
        **{"max_epochs": 3, "accumulate_grad_batches": 2, "accelerator": "cpu"} | options,
        callbacks=[*callbacks, best, EarlyStopping("val_loss", patience=patience, strict=False)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if data is Sampling:
        model, loaders = Sampling(), ()
    else:
        model, loaders = Model(), ((data or shuffled())(), DataLoader(ROWS, 10))
    trainer.fit(model, *loaders, ckpt_path=resume, weights_only=False if resume else None)
    path = Path(best.best_model_path)
    return digest(model), trainer.global_step, path.name, path.is_file()


@pytest.fixture
def in_job(tmp_path, monkeypatch):
    """Runs `fit` in a `SavingJob`."""
    monkeypatch.setenv(SOCKET_VARIABLE, "unused")
    jobs = []

    def in_job(checkpoint=None, stop_at=None, **options):
        jobs.append(job := SavingJob(tmp_path / f"job-{len(jobs)}", checkpoint, stop_at))
        callback = laststep.lightning.Callback()
        monkeypatch.setattr("laststep.lightning._fit.join", job.join)
        job.outcome = fit(tmp_path / "output", [callback], **options)
        return job

    return in_job


def own_generator():
    return shuffled(generator=torch.Generator().manual_seed(1))()


WORKERS = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
RELOADS = "reload_dataloaders_every_n_epochs"
SCRIPTS = {
    "augments": (9, {"data": shuffled(Noisy())}),
    "stops early": (9, {"patience": 2, "max_epochs": 9}),
    "stops early, after its least epochs": (9, {"patience": 1, "min_epochs": 3, "max_epochs": 9}),
    "validates in mid-epoch": (7, {"val_check_interval": 2, "max_steps": 7}),
    "saves by steps": (6, {"saver": {"every_n_train_steps": 2}, "max_epochs": 2}),
    "has persistent workers": (6, {"data": shuffled(**WORKERS), "max_epochs": 2}),
    "has its own generator": (6, {"data": own_generator, "max_epochs": 2}),
    "reloads": (6, {RELOADS: 1, "max_epochs": 2}),
    "draws its data each epoch": (6, {"data": Sampling, RELOADS: 1, "max_epochs": 2}),
    "draws its data every other epoch": (12, {"data": Sampling, RELOADS: 2, "max_epochs": 4}),
    "has two loaders": (6, {"data": lambda: [shuffled()(), shuffled()()], "max_epochs": 2}),
    "reads a stream": (6, {"data": lambda: DataLoader(Stream(), 2), "max_epochs": 2}),
    "reads a stream with a state": (6, {"data": Counting, "max_epochs": 2}),
    "has our Loader": (9, {"data": lambda: laststep.torch.Loader(Noisy(), 2, shuffle=True)}),
}


@pytest.mark.parametrize(("steps", "options"), SCRIPTS.values(), ids=SCRIPTS)
def test_every_step_resumes_to_what_a_plain_trainer_gives(tmp_path, in_job, steps, options):
    plain = fit(tmp_path / "plain", **options)
    calm = in_job(**options)
    assert calm.outcome == plain
    assert [save.step for save in calm.saves] == [*range(1, steps + 1), steps]
    assert {"loss", "val_loss"} <= calm.metrics.keys()
    kept = 3 if "saver" in options else 4  # with no monitor, no file is carried along
    for save in calm.saves:
        shutil.rmtree(tmp_path / "output", ignore_errors=True)  # it went with the pod
        resumed = in_job(save, **options)
        assert resumed.outcome[:kept] == plain[:kept], save
        assert resumed.step == steps and resumed.done


def test_a_checkpoint_of_a_resumed_epoch_resumes_too(in_job):
    calm = in_job()
    assert in_job(in_job(calm.saves[3]).saves[0]).outcome == calm.outcome


def test_drawn_data_survives_a_second_resume(in_job):
    options = {"data": Sampling, RELOADS: 1, "max_epochs": 2}
    calm = in_job(**options)
    assert in_job(in_job(calm.saves[3], **options).saves[0], **options).outcome == calm.outcome


def test_a_failed_write_is_raised_after_the_barrier(in_job):
    events = []

    class FullDisk(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            events.append("write")
            raise OSError(errno.ENOSPC, "No space left on device")

    class Watched(SingleDeviceStrategy):
        def barrier(self, name=None):
            events.append(name)

    with pytest.raises(OSError, match="No space left"):
        in_job(strategy=Watched(checkpoint_io=FullDisk()))
    assert events[-2:] == ["write", "Trainer.save_checkpoint"]


def test_skipped_batches_are_not_loaded(in_job):
    options = {"data": shuffled(Noisy()), "max_epochs": 1}
    after_four_batches = in_job(**options).saves[1]
    Noisy.fetched = 0
    in_job(after_four_batches, **options)
    assert Noisy.fetched == 2  # the one batch that is left


def test_a_stop_overrules_min_epochs_and_lasts(in_job):
    stopped = in_job(stop_at=2, min_epochs=3)
    assert stopped.outcome[1] == 2
    assert in_job(stopped.saves[-1], min_epochs=3).outcome[1] == 2


def test_more_epochs_continue_a_run_that_ended(in_job):
    continued = in_job(in_job(max_epochs=1).saves[-1])
    assert [save.step for save in continued.saves] == [4, 5, 6, 7, 8, 9, 9]


def test_a_job_begins_from_ckpt_path_and_lightning_can_load_its_checkpoints(tmp_path, in_job):
    fit(tmp_path / "elsewhere", max_epochs=1)
    (begun,) = (tmp_path / "elsewhere").iterdir()
    job = in_job(resume=begun, plugins=[AsyncCheckpointIO()])
    assert [save.step for save in job.saves] == [4, 5, 6, 7, 8, 9, 9]
    last = job.saves[-1].directory / "lightning.ckpt"
    assert digest(Model.load_from_checkpoint(last, weights_only=False)) == job.outcome[0]
    assert in_job(job.saves[3], resume=begun).outcome[:2] == job.outcome[:2]


def test_outside_a_job_the_trainer_simply_trains(tmp_path):
    callback = laststep.lightning.Callback()
    assert fit(tmp_path / "with", [callback]) == fit(tmp_path / "without")
    assert callback.job.step == 9


def test_misuse_raises_a_usage_error_that_names_it(tmp_path, monkeypatch):
    callback = laststep.lightning.Callback()
    with pytest.raises(UsageError, match="no job yet"):
        _ = callback.job
    with pytest.raises(UsageError, match="give it one"):
        fit(tmp_path, [callback, laststep.lightning.Callback()])
    with pytest.raises(UsageError, match="LearningRateFinder would run again"):
        fit(tmp_path, [callback, LearningRateFinder()])
    fit(tmp_path, [callback], max_epochs=1)
    monkeypatch.setenv(SOCKET_VARIABLE, "unused")
    with pytest.raises(UsageError, match="one call of fit"):
        fit(tmp_path, [callback])
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(UsageError, match=r"rank 1 of the job, but rank 0 .* PerRank"):
        fit(tmp_path, [laststep.lightning.Callback()])
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(UsageError, match="4 ranks, but the Trainer works with 1"):
        fit(tmp_path, [laststep.lightning.Callback()])


@pytest.mark.parametrize("version", ["2.5.6", "3.0.0"])
def test_an_unsupported_release_is_refused(monkeypatch, version):
    monkeypatch.setattr(lightning.pytorch, "__version__", version)
    monkeypatch.delitem(sys.modules, "laststep.lightning._callback", raising=False)
    with pytest.raises(ImportError, match=f"support lightning {version}: .*lightning>="):
        importlib.import_module("laststep.lightning._callback")
