"""The status of a job whose spec got past the schema, but not past the operator's own checks."""

from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.status.conditions import with_condition


def plan_invalid(
    status: TrainingJobStatus, generation: int, message: str, now: float
) -> TrainingJobStatus:
    """It waits to be mended. One that has started goes on with its last valid spec."""
    update: dict[str, object] = {"observed_generation": generation}
    if status.attempts == 0 and status.completion_time is None:
        update["message"] = f"the spec is invalid: {message}"
    return with_condition(status.model_copy(update=update), now, "Valid", False, "Invalid", message)
