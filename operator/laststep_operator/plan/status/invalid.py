"""Renders the status of a job whose spec passed the CRD's schema but not the operator's checks."""

from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.status.conditions import with_condition


def plan_invalid(
    status: TrainingJobStatus, generation: int, message: str, now: float
) -> TrainingJobStatus:
    """Returns the status with the condition `Valid` false, and `message` as the explanation.

    A job that has not started waits for a valid spec. One that has started goes on with its last
    valid spec.
    """
    update: dict[str, object] = {"observed_generation": generation}
    if status.attempts == 0 and status.completion_time is None:
        update["message"] = f"the spec is invalid: {message}"
    return with_condition(status.model_copy(update=update), now, "Valid", False, "Invalid", message)
