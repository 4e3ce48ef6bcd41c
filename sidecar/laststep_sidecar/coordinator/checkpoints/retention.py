"""Decides which checkpoints are deleted under `checkpoint.keep`. It does no I/O."""

from collections.abc import Sequence

from laststep_store.schema.records import Best, Commit, Policy, best_of


def expired(history: Sequence[Commit], policy: Policy) -> list[Commit]:
    """Returns the checkpoints that are to be deleted under `checkpoint.keep`, oldest first.

    `history` lists the job's checkpoints, newest first. One counts towards `keep` only once all its
    files have checksums, so an old one is not deleted before its replacement has been read back. A
    checkpoint that holds NaN or infinity never displaces one that does not. The newest, the best
    and pinned checkpoints always stay.
    """
    safe = [commit for commit in history if commit.checksummed]
    if len(safe) < policy.keep:
        return []
    least_kept = sorted(map(_worth, safe), reverse=True)[policy.keep - 1]
    best = best_of(history, policy.best)
    best_safe = best_of(safe, policy.best)
    return [
        commit
        for commit in reversed(history)
        if _worth(commit) < least_kept
        and commit.sequence < safe[0].sequence
        and commit.step not in policy.pinned_steps
        and commit is not best
        and commit is not best_safe
        and not _may_be_best(commit, policy.best)
    ]


def _worth(commit: Commit) -> tuple[bool, int]:
    """Returns a sort key that prefers checkpoints without NaN or infinity, and then newer ones."""
    return commit.not_finite is None, commit.sequence


def _may_be_best(commit: Commit, best: Best | None) -> bool:
    """Returns whether a checkpoint must be kept because this release cannot tell if it is the best.

    That happens when `checkpoint.best` has a `mode` that only a later release of laststep knows.
    """
    return best is not None and best.mode == "unknown" and best.metric in commit.metrics
