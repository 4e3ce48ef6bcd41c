"""Handles the commands (save, stop, restart and so on) that users put in a job's annotations.

Each annotation value is carried out once, and is then recorded in `status.commandsDone`.
"""

import hashlib

from laststep_operator.api.commands import FORCE, PREEMPT, RESTART, RETRY, SAVE, STOP
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan import progress
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.records import Attempt, Request


def pending(snapshot: JobSnapshot, status: TrainingJobStatus, verb: str) -> str | None:
    """Returns the value of the command `verb` if it has not been carried out yet, or else None."""
    value = snapshot.job.commands.get(verb)
    return value if value != status.commands_done.get(verb) else None


def save_request(snapshot: JobSnapshot, status: TrainingJobStatus) -> Request | None:
    """Returns the save request for a pending `laststep save`, or None if there is none."""
    value = pending(snapshot, status, SAVE)
    return Request(_request_id(snapshot, value), "manual") if value and snapshot.path else None


def stop_request(
    snapshot: JobSnapshot, status: TrainingJobStatus, attempt: Attempt
) -> Request | None:
    """Returns the save request for a pending `laststep stop`, or None if there is none.

    The request is made anew in each attempt, until a checkpoint has recorded the stop.
    """
    reason, checkpoint_state = pending(snapshot, status, STOP), snapshot.records.checkpoint_state
    if reason is None or (
        checkpoint_state and checkpoint_state.resume and checkpoint_state.resume.stop
    ):
        return None
    return Request(_request_id(snapshot, reason), "stop", attempt.token, stop=reason)


def retried(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Returns the status of a failed job reset to Pending, if `laststep retry` is pending.

    The retry waits until the old pods have ended, because a pod that is about to end would fail the
    new attempt.
    """
    ended = all(pod.finished or snapshot.is_on_dead_node(pod) for pod in snapshot.pods.values())
    if status.phase != "Failed" or not pending(snapshot, status, RETRY) or not ended:
        return status
    fresh = {"phase": "Pending", "message": "", "recent_failures": 0}
    return status.model_copy(update=fresh | {"completion_time": None, "start_time": None})


def settle(
    snapshot: JobSnapshot, status: TrainingJobStatus, nothing_to_force: bool, drill_is_over: bool
) -> TrainingJobStatus:
    """Returns the status with each user command that needs no more work added to `commandsDone`.

    `nothing_to_force` says that the attempt waits for no save that `--force` could skip.
    `drill_is_over` says that `laststep preempt` has no pod left to delete.
    """
    before, save = snapshot.job.status, save_request(snapshot, status)
    done = {
        SAVE: status.phase != "Running" or not save or progress.has_saved_for(snapshot, save.id),
        STOP: status.completion_time is not None,
        RESTART: status.phase != "Running",
        RETRY: before.phase != "Failed" or status.phase != "Failed",
        PREEMPT: drill_is_over,
        FORCE: status.phase != "Running" or nothing_to_force,
    }
    # Commands that a new job is created with were meant for the job that it was copied from.
    inherited = before.observed_generation == 0
    marks = {
        verb: value if done[verb] or inherited else status.commands_done.get(verb)
        for verb, value in snapshot.job.commands.items()
    }
    kept = {verb: value for verb, value in marks.items() if value}
    return (
        status
        if kept == status.commands_done
        else status.model_copy(update={"commands_done": kept})
    )


def _request_id(snapshot: JobSnapshot, value: str) -> str:
    """Returns a request id that stays the same for one command value on one job."""
    return hashlib.sha256(f"{snapshot.job.uid}/{value}".encode()).hexdigest()[:32]
