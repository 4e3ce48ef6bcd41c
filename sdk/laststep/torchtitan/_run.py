"""Runs a torchtitan Trainer's own `train()` as the job's training loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from laststep._adapters.trainers import Patches
from laststep.errors import UsageError
from laststep.job import Job, join
from laststep.torchtitan._state import TrainerState


class Run:
    """Takes the place of a Trainer's `train`, and wraps three of the calls that it makes.

    torchtitan has no callbacks. Its checkpointer's `load` joins the job, and the loop's condition
    counts the step, which by then includes its validation.
    """

    _job: Job

    def __init__(self, trainer: Any, train: Callable[..., Any]) -> None:
        if not hasattr(trainer, "checkpointer"):
            raise UsageError(
                "laststep.torchtitan runs the Trainer of torchtitan 0.3, and this one has no "
                "checkpointer: install torchtitan==0.3.0"
            )
        self._trainer, self._train = trainer, train
        self._patches = Patches()
        self._counted: int | None = None
        """The Trainer's last step that the job has counted, once the loop has begun."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        with self._patches as patches:
            patches.wrap(trainer.checkpointer, "load", self._join)
            patches.wrap(trainer, "batch_generator", self._batches)
            patches.wrap(trainer, "should_continue_training", self._should_continue)
            result = self._train(*args, **kwargs)
        if self._counted is None:
            raise UsageError(
                "this Trainer's train() has not called should_continue_training(), so nothing was "
                "saved: call it as the condition of the loop"
            )
        trainer.step = self._counted  # it has counted a step for which the data ran out
        self._job.finish()
        return result

    def _join(self, load: Callable[..., bool], step: int = -1) -> bool:
        """Joins the job. Only if that loads nothing does torchtitan load what it is told to."""
        trainer, patches = self._trainer, self._patches
        state = TrainerState(trainer)
        self._job = job = join(state, step=_own_step(trainer.checkpointer, step))
        has_loaded = bool(job.checkpoint or state.has_weights or load(step=step))
        with job._lock:  # a larger training.steps continues a run that has reached its own
            job._rank.set_total(job.step + max(trainer.config.training.steps - trainer.step, 0))
        patches.wrap(trainer.metrics_processor, "log", self._log)
        patches.section(trainer.checkpointer, "save", job, "torchtitan-save")
        if validator := getattr(trainer, "validator", None):
            patches.section(validator, "validate", job, "eval")
        return has_loaded

    def _batches(self, generate: Callable[[Any], Any], loader: Any) -> Any:
        # A new iterator draws a seed, and in a resume that must precede the generators' restoring.
        is_resume = self._job.checkpoint is not None and self._trainer.step > 0
        return generate(iter(loader) if is_resume else loader)

    def _should_continue(self, should_continue: Callable[[], bool]) -> bool:
        job, counted, self._counted = self._job, self._counted, self._trainer.step
        if counted is None:
            job._announce_loop()
        elif counted != self._counted:
            job.advance()
        if not should_continue():
            job._finish("total")
        return not job.done

    def _log(
        self, log: Callable[..., Any], step: int, loss: float, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(self._trainer, "pp_has_last_stage", True):  # other stages log -1
            self._job.report(loss=loss)
        return log(step, loss, *args, **kwargs)


def _own_step(checkpointer: Any, load_step: int) -> int:
    """Returns the step of the checkpoint in torchtitan's own folder that it would load, or 0."""
    if not (checkpointer.enable and hasattr(checkpointer, "_find_load_step")):
        return 0
    return max(load_step if load_step >= 0 else int(checkpointer._find_load_step()), 0)
