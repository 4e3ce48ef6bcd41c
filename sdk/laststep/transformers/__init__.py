"""Hugging Face's `Trainer` in a TrainingJob: `laststep.transformers.attach(trainer)`.

Our checkpoints have the layout of the Trainer's, and it resumes them itself, but they lie outside
`output_dir`: its saving and rotation go on beside ours, and neither touches the other's.
"""

from __future__ import annotations

from typing import Any

from laststep._adapters import packages, trainers
from laststep.errors import UsageError
from laststep.job import Job

_transformers = packages.require("transformers")
packages.require("accelerate")

from laststep.transformers import _support  # noqa: E402 - a missing package is named first
from laststep.transformers._run import Run  # noqa: E402

__all__ = ["Attachment", "attach"]


def attach(trainer: Any) -> Attachment:
    """Have `trainer.train()` join the job, resume by itself, and save when the job needs it."""
    if not isinstance(trainer, _transformers.Trainer):
        raise UsageError(f"attach() needs a transformers.Trainer, not {type(trainer).__name__}")
    if isinstance(getattr(trainer.train, "__self__", None), Attachment):
        raise UsageError("this trainer is already attached: call attach() once")
    if trainers.in_job():
        _support.require_resumable(trainer)
    attachment = Attachment(trainer)
    trainer.train = attachment._train
    return attachment


class Attachment:
    """What `attach` returns."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._plain_train = trainer.train
        self._run: Run | None = None

    @property
    def job(self) -> Job:
        """For `report`, `stop` and `section`, once `train()` has begun."""
        if self._run is None:
            raise UsageError("there is no job yet: trainer.train() joins it")
        return self._run.job

    def _train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if trainers.in_job() and (self._run is not None or trial is not None):
            raise UsageError(
                "a TrainingJob is one run, so it takes one call of train() and no "
                "hyperparameter_search(): give each run a job of its own"
            )
        self._run = Run(self._trainer, resume_from_checkpoint)
        with self._run.in_charge():
            return self._plain_train(self._run.source, trial, *args, **kwargs)
