"""Decides whether a change needs a reconcile soon, or is only progress to show in the status."""

from dataclasses import replace

from laststep_operator.api.status import CheckpointStatus, ProtectedCheckpoint, TrainingJobStatus
from laststep_operator.controller.workqueue import Priority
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
    "memory",
    "loss_protection",
    "chronicle",
    "goodput",
    "cost",
    "totals",
}
"""The status fields that only show training's progress, and so may be written late."""


def priority_for_report(old: Report | None, new: Report | None) -> Priority | None:
    """Returns the work queue's priority for a changed sidecar report, or `None` for the default."""
    if _is_terminating(new) and not _is_terminating(old):
        return Priority.NOTICE
    if new and new.silent_peers and not (old and old.silent_peers == new.silent_peers):
        return Priority.NOTICE
    return Priority.PROGRESS if old and new and _planned_on(old) == _planned_on(new) else None


def is_only_progress(old: TrainingJobStatus, new: TrainingJobStatus) -> bool:
    """Returns whether two statuses differ in nothing but progress, such as the step or the loss."""
    skipped = set(PROGRESS_FIELDS)
    if old.phase == "Running":
        skipped.add("message")
        if old.last_checkpoint and _is_routine(new.last_checkpoint):
            skipped |= {"last_checkpoint", "best_checkpoint"}
        if old.protected_checkpoint and _is_routine(new.protected_checkpoint):
            skipped.add("protected_checkpoint")
    return all(value == getattr(old, name) for name, value in new if name not in skipped)


def _is_routine(checkpoint: CheckpointStatus | ProtectedCheckpoint | None) -> bool:
    """Returns whether a checkpoint is periodic or manual, which a script may make on every step."""
    return checkpoint is not None and checkpoint.reason in ("periodic", "manual")


def _is_terminating(report: Report | None) -> bool:
    return bool(report and report.launcher and report.launcher.terminating)


def _planned_on(report: Report) -> tuple[object, ...]:
    """Returns the parts of a sidecar's report that the plan's decisions depend on."""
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
        report.silent_peers,
        report.listener,
        report.uploading,
        report.unprotected is None,
        report.awaits_compile_cache,
        report.stall.is_launcher_frozen,
        report.stall.frozen_peers,
        report.rescue and replace(report.rescue, time_share=0.0),
    )
