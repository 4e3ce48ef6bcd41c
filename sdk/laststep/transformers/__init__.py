"""Makes Hugging Face's `Trainer` save on a preemption notice and resume exactly.

Call `attach(trainer)` before `trainer.train()`. The job's checkpoints lie under `checkpoint.path`.
Unless FSDP or DeepSpeed shards them, they have the Trainer's layout, so `from_pretrained` loads
them. The Trainer's own saving and rotation in `output_dir` go on beside them. Importing this
package raises `ImportError` unless supported releases of `transformers` and `accelerate` are
installed.
"""

# `attach` checks the Trainer with `_unsupported`, and creates a `_run.Run` for each call of
# `train()`. That joins the job and counts the steps. It saves and restores through `_checkpoint`
# (the files), `_data` (the batches) and `_arguments` (edited TrainingArguments). `_subclasses` and
# `_scalars` find what a subclass of the Trainer adds, and the numbers that a run changes.
# `_releases` hides how the Trainer's loop differs between releases.

from __future__ import annotations

import inspect
from typing import Any

from laststep._adapters import packages, trainers
from laststep.errors import UsageError
from laststep.job import Job

_transformers = packages.require("transformers")
packages.require("accelerate")

from laststep.transformers import _unsupported  # noqa: E402 - a missing package is named first
from laststep.transformers._run import Run  # noqa: E402

__all__ = ["Attachment", "attach"]


def attach(trainer: Any) -> Attachment:
    """Makes `trainer.train()` join the job, resume by itself, and save when the job needs it.

    Only this trainer is changed, not its class. Outside a TrainingJob it simply trains. A step is
    one optimizer update, and it counts once its logging, evaluation and save have run. The
    `resume_from_checkpoint` of `train()` says only where a job begins while it has no checkpoint of
    its own.

    Args:
        trainer: A `transformers.Trainer`, or an instance of a subclass, that has not begun to
            train. Its `output_dir` must be outside `checkpoint.path`.

    Returns:
        An `Attachment`, which gives access to the job once `train()` has begun.

    Raises:
        UsageError: `trainer` is not a Trainer, or is attached already. In a TrainingJob, also if
            it could not be resumed exactly: with `enable_jit_checkpoint`, a layerwise
            optimizer, tensor, context or sequence parallelism, a model that is sharded already,
            or another number of ranks than the job's. There, `train()` raises it too if it is
            called a second time or by `hyperparameter_search`.

    Example:
        ```python
        import transformers
        import laststep.transformers

        trainer = transformers.Trainer(model=model, args=arguments, train_dataset=dataset)
        laststep.transformers.attach(trainer)
        trainer.train()
        ```
    """
    if not isinstance(trainer, _transformers.Trainer):
        raise UsageError(f"attach() needs a transformers.Trainer, not {type(trainer).__name__}")
    if isinstance(getattr(trainer.train, "__self__", None), Attachment):
        raise UsageError("this trainer is already attached: call attach() once")
    if trainers.in_job():
        _unsupported.require_resumable(trainer)
    attachment = Attachment(trainer)
    trainer.train = attachment._train
    return attachment


class Attachment:
    """A handle on an attached Trainer, through which the script reaches the job.

    Get one from `attach`, rather than constructing it.

    Args:
        trainer: The Trainer that is being attached.

    Example:
        ```python
        attachment = laststep.transformers.attach(trainer)


        class ReportEpoch(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                attachment.job.report(epoch=state.epoch)


        trainer.add_callback(ReportEpoch())
        ```
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._plain_train = trainer.train
        self._run: Run | None = None

    @property
    def job(self) -> Job:
        """Returns the `Job` that `train()` has joined, for its `report`, `stop` and `section`.

        `job.save` does not apply to a Trainer: use `save_steps`.

        Raises:
            UsageError: `train()` has not been called yet.
        """
        if self._run is None:
            raise UsageError("there is no job yet: trainer.train() joins it")
        return self._run.job

    def _train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs in place of `trainer.train`: joins the job, and calls the original method."""
        if trainers.in_job() and (self._run is not None or trial is not None):
            raise UsageError(
                "a TrainingJob is one run, so it takes one call of train() and no "
                "hyperparameter_search(): give each run a job of its own"
            )
        self._run = Run(self._trainer, resume_from_checkpoint)
        with self._run.patched():
            return _call_train(self._plain_train, self._run.source, trial, *args, **kwargs)


def _call_train(train: Any, source: Any, trial: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a Trainer's `train`, which a subclass may have given other parameters."""
    parameters = inspect.signature(train).parameters
    has_positional = any(each.kind < each.KEYWORD_ONLY for each in parameters.values())
    if args or (has_positional and "resume_from_checkpoint" not in parameters):
        return train(source, trial, *args, **kwargs)
    if trial is not None:
        kwargs["trial"] = trial
    return train(resume_from_checkpoint=source, **kwargs)
