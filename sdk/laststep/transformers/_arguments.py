"""Applies or refuses edits of the `TrainingArguments` when a run resumes.

Most edits take effect by themselves. This module handles those that the checkpoint would overrule
or contradict. The optimizer's own settings are left to `Hyperparameters`, and the batch size to
`_data.position`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from laststep._adapters import packages
from laststep._resume_check import findings
from laststep.errors import UsageError

_transformers = packages.require("transformers")

NEW_RUN = "start a new run under another checkpoint.path"
_INTERVALS = ("logging_steps", "eval_steps", "save_steps")
_TAKE_EFFECT = (
    "max_steps",
    "num_train_epochs",
    "warmup_steps",
    "warmup_ratio",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
)
_REFUSED = {
    "seed": "the random number generators go on from the checkpoint",
    "optim": "the checkpoint has the state of the old optimizer",
    "metric_for_best_model": "the best score so far was judged the old way",
    "greater_is_better": "the best score so far was judged the old way",
    "per_device_train_batch_size": "auto_find_batch_size goes on with the size that it found",
}


def describe(trainer: Any, max_steps: int) -> dict[str, Any]:
    """Returns the `TrainingArguments` that matter to a resume as plain data.

    Call it before a checkpoint is loaded.
    """
    args, state = trainer.args, _transformers.TrainerState()
    state.compute_steps(args, max_steps)  # an interval may be a fraction of max_steps
    names = filter(vars(args).__contains__, (*_TAKE_EFFECT, *_REFUSED))
    described = {name: getattr(args, name) for name in names}
    described |= {name: getattr(state, name) for name in _INTERVALS}
    for callback in exportable_callbacks(trainer):
        for name, value in callback.state().get("args", {}).items():
            described[f"{type(callback).__name__}.{name}"] = value
    return dict(json.loads(json.dumps(described, default=lambda value: type(value).__name__)))


def apply_edits(trainer: Any, before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> None:
    """Applies edited arguments to the newly loaded `TrainerState`, or raises `UsageError`.

    `before` and `now` come from `describe`. `before` is `None` for a checkpoint of release 0.1.0.
    """
    state = trainer.state
    if before is None:
        before = {name: getattr(state, name) for name in _INTERVALS}
    edits = {name: value for name, value in now.items() if before.get(name, value) != value}
    if state.best_metric is None:
        edits.pop("metric_for_best_model", None)
        edits.pop("greater_is_better", None)
    if not trainer.args.auto_find_batch_size:
        edits.pop("per_device_train_batch_size", None)
    for name, reason in _REFUSED.items():
        if name in edits:
            raise UsageError(
                f"{name} was {before[name]} and is now {now[name]}, but {reason}: undo the "
                f"change, or {NEW_RUN}"
            )
    state.train_batch_size = trainer._train_batch_size
    for name, value in edits.items():
        if name in _INTERVALS:
            setattr(state, name, value)
        note_edit(name, f"was {before[name]} and is now {value}", state.global_step)


def note_edit(name: str, change: str, step: int) -> None:
    """Reports an edit of the argument `name` that takes effect after `step`."""
    findings.note_edit(name, f"{change}, which takes effect after step {step}")


def exportable_callbacks(trainer: Any) -> list[Any]:
    """Returns the Trainer's `ExportableState` callbacks, whose state the Trainer itself saves."""
    exportable = _transformers.trainer_callback.ExportableState
    return [each for each in trainer.callback_handler.callbacks if isinstance(each, exportable)]
