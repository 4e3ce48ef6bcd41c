"""Tells a change that has to be acted on from one that is only to be shown."""

from laststep_operator.api.status import CheckpointStatus, TrainingJobStatus
from laststep_operator.controller.workqueue import Lane
from laststep_store.schema.records import Report

PROGRESS_FIELDS = {
    "step",
    "metrics",
    "not_finite_metrics",
    "loss_change",
    "train_state",
    "longest_seconds",
    "save_interval",
    "straggler",
    "chronicle",
    "goodput",
    "totals",
}
"""Of the status. No decision rests on them being written."""


def lane_for_report(old: Report | None, new: Report | None) -> Lane | None:
    """`None` for the job's usual one."""
    if _is_terminating(new) and not _is_terminating(old):
        return Lane.NOTICE
    return Lane.PROGRESS if old and new and _facts(old) == _facts(new) else None


def is_only_progress(old: TrainingJobStatus, new: TrainingJobStatus) -> bool:
    skipped = set(PROGRESS_FIELDS)
    if old.phase == "Running":
        skipped.add("message")
        if old.last_checkpoint and _is_routine(new.last_checkpoint):
            skipped |= {"last_checkpoint", "best_checkpoint"}
    return all(value == getattr(old, name) for name, value in new if name not in skipped)


def _is_routine(checkpoint: CheckpointStatus | None) -> bool:
    """A script may save on every step."""
    return checkpoint is not None and checkpoint.reason in ("periodic", "manual")


def _is_terminating(report: Report | None) -> bool:
    return bool(report and report.launcher and report.launcher.terminating)


def _facts(report: Report) -> tuple[object, ...]:
    """All that the plan decides on. Votes and results are the coordinator's business."""
    return (
        report.launcher,
        report.attached,
        report.token,
        report.step is None,
        report.step_seconds is None,
        report.stalled,
        report.storage_error,
        report.ending,
        report.rewound,
    )
