"""Holds the helpers and error messages that the coordinator's checkpoint tasks share."""

from collections.abc import Iterable

from laststep_common.protocol.messages import Committed
from laststep_sidecar.storage.manifest import ABANDONED
from laststep_sidecar.storage.repository import Unusable
from laststep_store.schema import keys
from laststep_store.schema.records import (
    Attempt,
    CheckpointState,
    Commit,
    Policy,
    Protected,
    best_of,
)

MAX_PROBLEMS_LISTED = 8
"""The most checkpoints that a record or a message lists as damaged or as lacking a marker."""


def commit_key(name: str) -> str:
    """Returns the store key of a checkpoint's `Commit` record, relative to the job's prefix."""
    return keys.COMMITS + name


def best_for_ranks(history: Iterable[Commit], policy: Policy) -> Committed | None:
    """Returns the best checkpoint by `checkpoint.best`, in the form that is sent to the ranks."""
    if (best := best_of(history, policy.best)) is None:
        return None
    return Committed(
        best.uuid, best.name, best.step, best.reason, best.world_size, metrics=best.metrics
    )


def still_protected(state: CheckpointState, commit: Commit | None) -> Protected | None:
    """Returns what `CheckpointState.protected` is once `commit`, if there is one, is durable."""
    protected = state.protected
    is_passed = protected and commit and commit.sequence >= protected.sequence
    return None if is_passed and not state.handed_over else protected


def none_loads_message(attempt: Attempt, problems: tuple[str, ...]) -> str:
    """Returns the error for a job whose checkpoints are all damaged, missing or rolled back.

    `problems` says what is wrong with each of them.
    """
    why = "; ".join(problems[:MAX_PROBLEMS_LISTED]) or "they are all gone"
    if attempt.policy.rollback:
        why += f". To take back what a rollback went past, delete its {ABANDONED}"
    return (
        f"checkpoints were committed to {attempt.policy.path}, but none can be loaded: {why}. "
        f"To start from the beginning, use a new path"
    )


def unusable_path_message(attempt: Attempt, error: Unusable) -> str:
    """Returns the error for a job that cannot use its `checkpoint.path`."""
    return f"cannot use the checkpoint path {attempt.policy.path}: {error}"
