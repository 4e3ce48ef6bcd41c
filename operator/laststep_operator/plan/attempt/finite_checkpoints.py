"""Checks whether a job's newest checkpoint holds NaN or infinity, and says how to roll back."""

from laststep_common.protocol.messages import MAX_TEXT_LENGTH
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.records import Commit


def problem(snapshot: JobSnapshot) -> str | None:
    """Returns a message about NaN or infinity in the newest checkpoint, or None if it is finite."""
    checkpoint_state = snapshot.records.checkpoint_state
    newest = next(
        iter(_checkpoints(snapshot)), checkpoint_state.resume if checkpoint_state else None
    )
    if newest is None or newest.not_finite is None:
        return None
    what = newest.not_finite[:MAX_TEXT_LENGTH]
    return f"the checkpoint of step {newest.step} holds NaN or infinity ({what})"


def remedy(snapshot: JobSnapshot) -> str:
    """Returns advice for users on how to roll back to the newest checkpoint without NaN or inf."""
    finite = next((commit for commit in _checkpoints(snapshot) if commit.not_finite is None), None)
    if finite is None:
        return "There is no finite checkpoint to go back to"
    job = snapshot.job
    how = f"run `laststep rollback {job.key.name} {finite.step} -n {job.key.namespace}`"
    if job.is_local:
        how = f"set spec.checkpoint.rollback to {{step: {finite.step}}}"
    return f"The last finite checkpoint is of step {finite.step}: to go back to it, {how}"


def _checkpoints(snapshot: JobSnapshot) -> list[Commit]:
    """Returns the job's committed checkpoints, newest first, or none until they are listed."""
    checkpoint_state = snapshot.records.checkpoint_state
    return (
        snapshot.records.settled_history(checkpoint_state)
        if checkpoint_state and checkpoint_state.ready
        else []
    )
