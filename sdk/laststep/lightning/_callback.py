"""The callback itself. `_fit.Fit` does the work."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

from laststep._adapters import packages, trainers
from laststep.errors import UsageError
from laststep.job import Job

# The two packages hold the same code, but a Trainer refuses the other one's callbacks.
_standalone = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
_lightning = packages.require("pytorch_lightning" if _standalone else "lightning.pytorch")

from laststep.lightning._fit import Fit  # noqa: E402 - a missing package is named first


class Callback(_lightning.Callback):  # type: ignore[misc,name-defined]
    """Has `trainer.fit()` join the job, resume by itself, and save when the job needs it."""

    def __init__(self) -> None:
        self._fit: Fit | None = None
        self._has_fitted = False

    @property
    def job(self) -> Job:
        """For `report`, `stop` and `section`, from `on_train_start` on."""
        if self._fit is None or self._fit.job is None:
            raise UsageError("there is no job yet: trainer.fit() joins it")
        return self._fit.job

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        kinds = _lightning.callbacks
        finders = (kinds.LearningRateFinder, kinds.BatchSizeFinder)
        tuners = [callback for callback in trainer.callbacks if isinstance(callback, finders)]
        if stage != "fit" or any(tuner._early_exit for tuner in tuners):
            return  # a Tuner's trial is no part of the run
        if sum(isinstance(callback, Callback) for callback in trainer.callbacks) > 1:
            raise UsageError("the Trainer has two laststep.lightning.Callback: give it one")
        if tuners:
            raise UsageError(
                f"{type(tuners[0]).__name__} would run again at every resume: tune first, and "
                "put the value that it finds in the script"
            )
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise UsageError(
                "a training_step that takes dataloader_iter cannot be resumed in the middle of "
                "an epoch: have it take a batch"
            )
        if self._has_fitted and trainers.in_job():
            raise UsageError(
                "a TrainingJob is one run, so it takes one call of fit(): give each run a job "
                "of its own"
            )
        trainers.require_all_ranks(
            trainer.world_size, "set its num_nodes to spec.workers and devices to ranksPerWorker"
        )
        rank = int(os.environ.get("RANK", 0))
        if trainers.in_job() and trainer.global_rank != rank:
            raise UsageError(
                f"this process is rank {rank} of the job, but rank {trainer.global_rank} of the "
                "Trainer: set spec.launch to PerRank, so that the job starts the ranks"
            )
        if trainers.in_job():
            _require_resumable(trainer)
        self._has_fitted = True
        self._fit = Fit(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit is not None:
            self._fit.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit is not None:
            self._fit.close()


def _require_resumable(trainer: Any) -> None:
    """Refuse the parts of Lightning whose state a resume would not bring back."""
    strategies = _lightning.strategies
    resumable = strategies.SingleDeviceStrategy, strategies.DDPStrategy
    others = (
        strategies.DeepSpeedStrategy,
        strategies.SingleDeviceXLAStrategy,
        strategies.XLAStrategy,
    )
    strategy = trainer.strategy
    if isinstance(strategy, others) or not isinstance(
        strategy, (*resumable, strategies.ModelParallelStrategy)
    ):
        raise UsageError(
            f"laststep cannot resume a {type(strategy).__name__} exactly: use strategy='ddp', or "
            "ModelParallelStrategy with fully_shard (FSDP2) in configure_model"
        )
    if any(isinstance(each, _lightning.callbacks.ModelPruning) for each in trainer.callbacks):
        raise UsageError(
            "ModelPruning's masks are not in Lightning's checkpoints, so pruned weights would grow "
            "back after a resume: prune with torch.nn.utils.prune before fit(), or after it"
        )
