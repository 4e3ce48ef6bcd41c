"""Tells whether a job's newest checkpoint holds NaN or infinity, and names the way back."""

from laststep_operator.plan.snapshot import Scene
from laststep_protocol.messages import MAX_TEXT_LENGTH
from laststep_store.schema.records import Commit


def problem(scene: Scene) -> str | None:
    """Return what is not finite in the newest checkpoint, if anything is."""
    ledger = scene.records.ledger
    newest = next(iter(_checkpoints(scene)), ledger.resume if ledger else None)
    if newest is None or newest.not_finite is None:
        return None
    what = newest.not_finite[:MAX_TEXT_LENGTH]
    return f"the checkpoint of step {newest.step} holds NaN or infinity ({what})"


def remedy(scene: Scene) -> str:
    """Return a sentence that names the last finite checkpoint, and how to go back to it."""
    finite = next((commit for commit in _checkpoints(scene) if commit.not_finite is None), None)
    if finite is None:
        return "There is no finite checkpoint to go back to"
    job = scene.job
    how = f"run `laststep rollback {job.key.name} {finite.step} -n {job.key.namespace}`"
    if job.is_local:
        how = f"set spec.checkpoint.rollback to {{step: {finite.step}}}"
    return f"The last finite checkpoint is of step {finite.step}: to go back to it, {how}"


def _checkpoints(scene: Scene) -> list[Commit]:
    ledger = scene.records.ledger
    return scene.records.settled_history(ledger) if ledger and ledger.ready else []
