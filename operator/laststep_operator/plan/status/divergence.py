"""Sets the condition `Finite`, for a job whose checkpoints or loss have become NaN or infinite."""

from collections.abc import Iterator

from laststep_common.losses import is_training_loss
from laststep_operator.api.status import LossChange, TrainingJobStatus
from laststep_operator.plan.actions import Event
from laststep_operator.plan.attempt import finite_checkpoints
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_operator.plan.status.conditions import with_condition

FINITE = "Finite"
# A loss scaler skips a step that overflows, so the loss has to stay that way for a while: for this
# many steps, and for as long as the script takes to report it this many times more.
LEAST_STEPS = 10
FURTHER_REPORTS = 2


def observe(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Returns the status with the condition `Finite`, which is absent until training diverges."""
    checkpoint_state = snapshot.records.checkpoint_state
    if not (
        status.phase == "Running"
        and snapshot.attempt
        and checkpoint_state
        and checkpoint_state.ready
    ):
        return status
    status = _follow_loss(snapshot, status)
    if problem := finite_checkpoints.problem(snapshot):
        reason = "CheckpointNotFinite"
    elif problem := _loss_problem(snapshot, status):
        reason = "LossNotFinite"
    elif status.condition(FINITE):
        return with_condition(status, snapshot.now, FINITE, True, "Finite")
    else:
        return status
    message = f"{problem}. {finite_checkpoints.remedy(snapshot)}"
    return with_condition(status, snapshot.now, FINITE, False, reason, message)


def events(status: TrainingJobStatus) -> Iterator[Event]:
    """Yields the warning `NotFinite` once each time that the condition `Finite` turns false."""
    if (condition := status.condition(FINITE)) and condition.status == "False":
        key = f"not-finite/{condition.last_transition_time.timestamp()}"
        yield Event(key, "NotFinite", f"Training has diverged: {condition.message}", "Warning")


def _follow_loss(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Returns the status with `lossChange` updated, if the script has reported a different loss.

    That field shows how often the script reports its loss, and for how long the loss has been NaN.
    """
    if _losses(status) == _losses(snapshot.job.status):
        return status
    before = status.loss_change.step if status.loss_change else 0
    change = LossChange(step=status.step, steps_between=max(status.step - before, 0))
    return status.model_copy(update={"loss_change": change})


def _losses(status: TrainingJobStatus) -> dict[str, float | None]:
    """Returns the reported metrics that are named like a training loss. NaN or inf becomes None."""
    values = status.metrics | dict.fromkeys(status.not_finite_metrics)
    return {name: value for name, value in values.items() if is_training_loss(name)}


def _loss_problem(snapshot: JobSnapshot, status: TrainingJobStatus) -> str | None:
    """Returns a message if a training loss has stayed NaN or infinite for long enough."""
    # Until a new attempt reports, the status holds what the last one did.
    reported = {name for report in snapshot.reports for name in report.not_finite_metrics}
    names = (name for name in status.not_finite_metrics if name in reported)
    name, change = next(filter(is_training_loss, names), None), status.loss_change
    if name is None or change is None:
        return None
    if status.step - change.step < max(LEAST_STEPS, FURTHER_REPORTS * change.steps_between):
        return None
    return f"the reported {name} has not been finite since step {change.step}"
