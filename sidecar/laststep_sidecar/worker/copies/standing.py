"""Decides whether the job still needs a save of which some pod holds a shard. It does no I/O."""

from enum import Enum, auto

from laststep_common.protocol.messages import Save
from laststep_sidecar.storage import origin
from laststep_store.schema.records import CheckpointState, Policy


class Standing(Enum):
    """What has become of a save."""

    PENDING = auto()
    """It is not durable, and may still be committed or resumed."""
    UNDECIDED = auto()
    """The next attempt may resume it, but nobody has found a reason to upload it yet."""
    DURABLE = auto()
    """It is the newest checkpoint, so a copy in memory spares a restart the storage."""
    OBSOLETE = auto()
    """It was discarded or replaced. Its folder in the storage may be deleted at any moment."""


def standing_of(
    name: str, token: str, attempt: int, save: Save, state: CheckpointState | None
) -> Standing:
    """Returns what has become of a save, given the job's latest `CheckpointState`.

    `token` and `attempt` identify the attempt that made the save.
    """
    if state is None or (state.origin and attempt > origin.parse(state.origin).attempt):
        # The store has been wiped or restored.
        return Standing.UNDECIDED if save.frequent else Standing.PENDING
    protected = state.protected.name if state.protected else None
    committed = next((each.save for each in reversed(state.outcomes) if each.kept), None)
    if token == state.token and save.frequent:
        is_passed = committed is not None and committed.step >= save.step
        return Standing.OBSOLETE if is_passed else Standing.UNDECIDED
    if token == state.token:
        if save.ordinal >= state.settled:
            return Standing.PENDING
        is_newest = committed is not None and committed.ordinal == save.ordinal
        if is_newest and protected in (None, name):
            return Standing.DURABLE
    elif name in state.inherited:
        return Standing.PENDING
    elif not state.ready:
        return Standing.UNDECIDED
    elif state.resume and state.resume.name == name and not (committed or protected):
        return Standing.DURABLE
    return Standing.PENDING if name == protected else Standing.OBSOLETE


def may_outlast_newer(save: Save, metrics: bool, policy: Policy) -> bool:
    """Returns whether a save is pinned or may be the best, so that no newer one replaces it.

    `metrics` says whether the script gave the save any. Only rank 0's count, so every other rank
    has to assume that a `job.save` is the best.
    """
    if save.step in policy.pinned_steps and not save.frequent:
        return True
    return policy.best is not None and (metrics or save.reason == "manual")
