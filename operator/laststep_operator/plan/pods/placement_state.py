"""What `status.placement` means for the pods at this moment. `placement` keeps it up to date."""

from laststep_operator.api import values
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.snapshot import JobSnapshot


def fallback_time(snapshot: JobSnapshot, status: TrainingJobStatus) -> float | None:
    fallback, wait = snapshot.job.spec.fallback, status.placement
    if not (fallback and wait and wait.waiting_since):
        return None
    return wait.waiting_since.timestamp() + values.seconds(fallback.after)


def is_falling_back(snapshot: JobSnapshot, status: TrainingJobStatus) -> bool:
    due = fallback_time(snapshot, status)
    return due is not None and snapshot.now >= due


def release_time(snapshot: JobSnapshot, status: TrainingJobStatus) -> float | None:
    if not (status.placement and status.placement.holding_since):
        return None
    timeout = values.seconds(snapshot.job.spec.placement_timeout)
    return status.placement.holding_since.timestamp() + timeout


def retry_time(snapshot: JobSnapshot, status: TrainingJobStatus) -> float | None:
    """Until then, the job wants no pod but those that train."""
    wait = status.placement
    # To have let go of spares is no reason to let go of the survivors of the attempt.
    if not (wait and wait.retry_time) or wait.spares != (status.phase == "Running"):
        return None
    return wait.retry_time.timestamp() if wait.retry_time.timestamp() > snapshot.now else None
