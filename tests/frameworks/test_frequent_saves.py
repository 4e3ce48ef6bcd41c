"""Frequent saves of each framework's adapter go unnoticed, and a job resumes them exactly."""

import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lightning
import pytest
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.profilers import SimpleProfiler

from laststep._adapters.base import Adapter
from laststep._runtime.rank_io import Skip
from laststep._saving.frequent import NO_ROOM, FrequentGate
from laststep_common import host_memory
from laststep_common.formats import shared_memory
from laststep_common.host_memory import Budget
from tests.frameworks import trainers
from tests.frameworks.examples import run_example
from tests.frameworks.lightning_fits import Fits, Net
from tests.frameworks.outcomes import resumed_at
from tests.frameworks.trainer_jobs import ending
from tests.pytorch.ranks import run_ranks

# Both Trainers end an epoch at step 20, and evaluate there.
REGULAR_STEP, FREQUENT_STEP = 15, 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "args", "lost"),
    [
        pytest.param("fsdp", "--steps=25", 1, id="fsdp"),
        pytest.param("jax", "--steps=25", 1, id="jax"),
        # Worker 0 writes all of a Trainer's weights.
        pytest.param("lightning", "--epochs=2 --output={}", 0, id="lightning"),
        pytest.param("transformers", "--epochs=2 --output={}", 0, id="transformers"),
    ],
)
def test_a_job_that_loses_a_worker_resumes_a_frequent_save(example, args, lost, tmp_path):
    def run(folder, wrapper, spec, **options):
        words = [word.format(folder / "output") for word in args.split()]
        command = ["python", *wrapper, f"examples/{example}/train.py", *words]
        return run_example(example, folder, command=command, spec=spec, **options)

    regular = {"every": "1h", "everySteps": REGULAR_STEP, "keep": 9}
    calm = run(tmp_path / "calm", [], {"workers": 1, "ranksPerWorker": 2})
    killed = run(
        tmp_path / "killed",
        ["tests/frameworks/scripts/saves_frequently.py", REGULAR_STEP],
        {"ranksPerWorker": 1, "checkpoint": regular},
        kill_at=[f"{FREQUENT_STEP + 1}:{lost}"],
    )

    assert (killed.counts, resumed_at(killed)) == ((2, 1, 0), [FREQUENT_STEP])
    assert ending(killed) == ending(calm)
    assert killed.summary["differences"] == killed.summary["edits"] == []
    # Of the frequent saves, only the one that was resumed is committed.
    checkpoints = killed.checkpoints()
    assert [each["step"] for each in checkpoints[:2]] == [REGULAR_STEP, FREQUENT_STEP]
    if example == "jax":
        has_orbax = [Path(each["directory"], "orbax").is_dir() for each in checkpoints]
        assert has_orbax == [True, False, True]


def check_on_two_ranks(folder, ranks_without_room):
    """Returns this rank's answer at each frequent save, and the keys that stay in the store."""
    rank, memory = dist.get_rank(), folder / str(dist.get_rank())
    memory.mkdir()
    shared_memory.announce(memory, 1 << 20)
    orders = SimpleNamespace(ranks_per_worker=1)
    session = SimpleNamespace(
        world_size=2, token="token", connected=True, rank=SimpleNamespace(orders=orders)
    )
    gate, answers = FrequentGate(Adapter(), session), []
    for short in ranks_without_room:
        budget = Budget(1 << 30, 0 if rank in short else 1 << 30)
        with mock.patch.object(host_memory, "budgets", return_value=[budget]):
            answers.append(gate.check(memory, is_busy=False))
    dist.barrier()
    keys = dist.distributed_c10d._get_default_store().list_keys()
    return answers, [key for key in keys if "laststep/" in key]


@pytest.mark.slow
def test_all_ranks_skip_a_collective_save_if_one_has_no_room(tmp_path):
    (first, keys), (second, _) = run_ranks(2, check_on_two_ranks, tmp_path, [[], [1], [0, 1], []])

    assert first == [None, Skip(), Skip(NO_ROOM), None]
    assert second == [None, Skip(NO_ROOM), Skip(NO_ROOM), None]
    assert len(keys) == 1


def test_frequent_saves_of_a_transformers_trainer_print_and_log_nothing(tmp_path, capsys, caplog):
    trainer = trainers.build(tmp_path / "output", max_steps=3)
    with (
        mock.patch.object(logging.getLogger("transformers"), "propagate", True),
        caplog.at_level(logging.INFO, "transformers"),
    ):
        saves = trainers.Jobs(tmp_path)(trainer).saves

    assert [each.frequent for each in saves] == [True, False, True, False]
    assert [str(each.directory) in caplog.text for each in saves] == [False, True, False, True]
    bars = [line for line in capsys.readouterr().err.split("\n") if "Writing model shards" in line]
    assert len(bars) == 2


class UploadingTrainer(transformers.Trainer):
    def save_model(self, *args, **kwargs):
        super().save_model(*args, **kwargs)


def test_a_transformers_trainer_that_saves_in_its_own_way_makes_no_frequent_saves(tmp_path):
    trainer = trainers.build(tmp_path, model=trainers.Small, kind=UploadingTrainer, max_steps=1)

    job = trainers.Jobs(tmp_path)(trainer)

    assert "UploadingTrainer.save_model" in job._state.why_no_frequent_saves()


@pytest.mark.parametrize("plugins", [[], [AsyncCheckpointIO()]], ids=["plain", "async"])
def test_frequent_saves_of_lightning_skip_the_profiler_and_the_disk(tmp_path, plugins):
    profiler = SimpleProfiler()

    with mock.patch.object(tempfile, "mkstemp", wraps=tempfile.mkstemp) as temporary_file:
        trainer = Fits(tmp_path).in_job(
            lambda: {"max_epochs": 1, "profiler": profiler, "plugins": plugins}
        )

    assert [each.frequent for each in trainer.saves] == [True, False, True, False]
    assert all((each.directory / "lightning.ckpt").exists() for each in trainer.saves)
    assert len(profiler.recorded_durations["save_checkpoint"]) == temporary_file.call_count == 2


class ExportingModule(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["exported"] = True


class ExportingCallback(lightning.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["exported"] = True


class UploadingPlugin(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        super().save_checkpoint(*args, **kwargs)


@pytest.mark.parametrize(
    "script",
    [
        lambda: {"model": ExportingModule()},
        lambda: {"callbacks": [ExportingCallback()]},
        lambda: {"plugins": [AsyncCheckpointIO(UploadingPlugin())]},
    ],
    ids=["module", "callback", "plugin"],
)
def test_lightning_makes_no_frequent_saves_that_would_call_the_scripts_hook(tmp_path, script):
    trainer = Fits(tmp_path).in_job(lambda: script() | {"max_steps": 1})

    assert [each.frequent for each in trainer.saves] == [False, False]
