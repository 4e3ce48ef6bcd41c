"""Decides which metric makes a checkpoint the best, and words the errors about that choice."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from laststep._telemetry.metrics import check_name

_MODES = dict.fromkeys(
    ("loss", "error", "err", "perplexity", "ppl", "nll", "mse", "rmse", "mae", "wer", "cer"), "min"
) | dict.fromkeys(
    ("accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "bleu", "iou", "reward"), "max"
)
# Any other word may turn the direction around, as in `neg_loss` or `accuracy_drop`.
_QUALIFIER = re.compile(r"val|valid|validation|eval|dev|test|train|mean|avg|rate|(top)?\d*")
_NOT_QUALITIES = {"epoch", "step", "lr", "learning_rate"}


@dataclass(frozen=True)
class Criterion:
    """The metric by which checkpoints are compared, and its mode: `min` or `max`."""

    metric: str
    mode: str

    def __str__(self) -> str:
        return f"{{metric: {self.metric}, mode: {self.mode}}}"

    def prefers(
        self, metrics: Mapping[str, float], best_so_far: Mapping[str, float] | None
    ) -> bool:
        """Returns whether `metrics` beat those of the best checkpoint so far. A tie does not."""
        if self.metric not in metrics:
            return False
        sign = 1 if self.mode == "min" else -1
        return best_so_far is None or sign * metrics[self.metric] < sign * best_so_far[self.metric]


def parse(best: object) -> Criterion | None:
    """Returns the metric and mode in `join`'s `best` argument, or raises `ValueError`."""
    if best is None:
        return None
    if not (isinstance(best, (tuple, list)) and len(best) == 2 and best[1] in ("min", "max")):
        raise ValueError(
            f'best must be a metric and "min" or "max", as in ("val_loss", "min"), not {best!r:.80}'
        )
    check_name(best[0], "the metric of best")
    return Criterion(*best)


def infer(names: Collection[str]) -> Criterion | None:
    """Guesses from metric names how to choose the best checkpoint, or returns `None`.

    There must be one metric, apart from counters such as `epoch`, and its name must show whether
    less or more is better, as `val_loss` and `accuracy` do.
    """
    candidates = set(names) - _NOT_QUALITIES
    if len(candidates) != 1:
        return None
    (name,) = candidates
    words = [word for word in re.split(r"[_/. -]", name.lower()) if not _QUALIFIER.fullmatch(word)]
    return Criterion(name, _MODES[words[0]]) if len(words) == 1 and words[0] in _MODES else None


def ambiguous(names: Collection[str]) -> str:
    """Returns the error message for metrics whose names do not show which checkpoint is best."""
    return (
        f"outside a TrainingJob there is no checkpoint.best, and the metrics given to job.save() "
        f"({', '.join(sorted(names))}) do not say which checkpoint is the best. Name the metric, "
        f'and whether less or more is better: laststep.join(state, best=("METRIC", "min" or "max"))'
    )


def absent(criterion: Criterion, names: Collection[str]) -> str | None:
    """Returns an error message if the metric that chooses the best checkpoint was never given.

    `names` are all metric names that the script has passed to `job.save`. If there are none yet, or
    the metric is among them, the result is `None`.
    """
    if not names or criterion.metric in names:
        return None
    return (
        f"the best checkpoint is chosen by {criterion.metric!r}, but job.save() has only been "
        f"given {', '.join(sorted(names))}. Pass that metric, or choose by one of these"
    )


def not_kept(use: str, example: Criterion | None, keeps_checkpoints: bool) -> str:
    """Returns the error message for a script that needs `spec.checkpoint.best` in a job without it.

    `use` names the feature that needs it, such as `job.best`. `example` is the metric and mode to
    suggest, and `keeps_checkpoints` says whether the job has a `spec.checkpoint` at all.
    """
    lacks = "spec.checkpoint.best" if keeps_checkpoints else "spec.checkpoint"
    path = "" if keeps_checkpoints else "spec.checkpoint.path, and "
    return (
        f"the script uses {use}, but the job has no {lacks}, so no best checkpoint is kept. Set "
        f"{path}spec.checkpoint.best: {example or Criterion('METRIC', 'min or max')}"
    )


def disagreement(in_script: Criterion, in_job: Criterion) -> str:
    """Returns the error message for a script and a job spec that pick the best differently."""
    return (
        f"the script chooses its best checkpoint by {in_script}, and spec.checkpoint.best by "
        f"{in_job}. Make that field and the `best` argument of laststep.join() agree"
    )
