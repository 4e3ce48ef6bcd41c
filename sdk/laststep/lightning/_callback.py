"""Defines the public `Callback`, which checks the Trainer and leaves the work to `_fit.Fit`."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

from laststep._adapters import packages, trainers
from laststep.errors import UsageError
from laststep.job import Job
from laststep.lightning._builtins import builtin_callbacks

# The two packages hold the same code, but a Trainer refuses the other one's callbacks.
_standalone = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
_lightning = packages.require("pytorch_lightning" if _standalone else "lightning.pytorch")

from laststep.lightning._fit import Fit  # noqa: E402 - a missing package is named first
from laststep.lightning._sharded_fit import ShardedFit  # noqa: E402


class Callback(_lightning.Callback):  # type: ignore[misc,name-defined]
    """A Lightning callback that makes `trainer.fit()` join the job, resume and save by itself.

    It takes no arguments. Each of the job's checkpoints holds a `lightning.ckpt`, which
    `load_from_checkpoint` reads, and a small folder for each rank. A step is a batch that ends in
    an optimizer update, and it counts once its validation, schedulers and callbacks have run. The
    `ckpt_path` of `fit()` says only where a job begins while it has no checkpoint of its own.

    The Trainer's `num_nodes` must equal `spec.workers`, and its `devices` must equal
    `spec.ranksPerWorker`. The strategy must be a single device, DDP, `FSDPStrategy` or
    `ModelParallelStrategy`.

    Raises:
        UsageError: `fit()` raises it for a Trainer that could not be resumed exactly: one with two
            of these callbacks, a `LearningRateFinder` or a `BatchSizeFinder`, or a `training_step`
            that takes `dataloader_iter`. In a TrainingJob it also refuses another strategy,
            another number of ranks than the job's, `ModelPruning`, and a second call of `fit()`.

    Example:
        ```python
        import lightning
        import laststep.lightning

        trainer = lightning.Trainer(max_epochs=10, callbacks=[laststep.lightning.Callback()])
        trainer.fit(model, train_loader, val_loader)
        ```
    """

    def __init__(self) -> None:
        self._fit: Fit | None = None
        self._has_fitted = False

    @property
    def job(self) -> Job:
        """Returns the `Job` that `fit()` has joined, for its `report`, `stop` and `section`.

        It is available from `on_train_start` on. `job.save` does not apply to a Trainer: use
        `ModelCheckpoint`.

        Raises:
            UsageError: `fit()` has not joined the job yet.
        """
        if self._fit is None or self._fit.job is None:
            raise UsageError("there is no job yet: trainer.fit() joins it")
        return self._fit.job

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Checks that the Trainer can be resumed, and hooks into its fit loop.

        Lightning calls this method. In a TrainingJob, it also lets LightningCLI overwrite the
        `config.yaml` of an earlier attempt. It does nothing else for any stage other than `fit`.
        """
        if trainers.in_job():
            # LightningCLI puts this callback after the script's, so it has yet to be set up.
            for saver in builtin_callbacks(trainer, "SaveConfigCallback"):
                saver.overwrite = True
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
        is_sharded = isinstance(trainer.strategy, _sharding_strategies())
        self._fit = (ShardedFit if is_sharded else Fit)(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Undoes laststep's patches of the Trainer. Lightning calls this when a stage ends."""
        if self._fit is not None:
            self._fit.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Undoes laststep's patches of the Trainer. Lightning calls this when a stage raises."""
        if self._fit is not None:
            self._fit.close()


def _sharding_strategies() -> tuple[type, ...]:
    return _lightning.strategies.FSDPStrategy, _lightning.strategies.ModelParallelStrategy


def _require_resumable(trainer: Any) -> None:
    """Raises `UsageError` for a strategy or a callback whose state a resume would not restore."""
    strategies = _lightning.strategies
    resumable = strategies.SingleDeviceStrategy, strategies.DDPStrategy
    others = (
        strategies.DeepSpeedStrategy,
        strategies.SingleDeviceXLAStrategy,
        strategies.XLAStrategy,
    )
    strategy = trainer.strategy
    if isinstance(strategy, others) or not isinstance(
        strategy, (*resumable, *_sharding_strategies())
    ):
        raise UsageError(
            f"laststep cannot resume a {type(strategy).__name__} exactly: use strategy='ddp' or "
            "'fsdp', or ModelParallelStrategy with fully_shard (FSDP2) in configure_model"
        )
    if any(isinstance(each, _lightning.callbacks.ModelPruning) for each in trainer.callbacks):
        raise UsageError(
            "ModelPruning's masks are not in Lightning's checkpoints, so pruned weights would grow "
            "back after a resume: prune with torch.nn.utils.prune before fit(), or after it"
        )
