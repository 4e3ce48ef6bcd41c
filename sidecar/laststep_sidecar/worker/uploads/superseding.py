"""Decides which staged saves a worker gives up when they come faster than it can upload them.

A checkpoint needs every worker's part. If each worker simply took the newest save whenever it was
free, workers of different speeds would take different saves, and none would ever be complete. So
besides the newest, each keeps the save that comes first in a fixed order: a multiple of 4 before a
multiple of 2, that before an odd ordinal, and so on. A worker that gets at most n new saves during
one upload therefore uploads every multiple of the first power of two above n, and so do all faster
workers. That needs no agreement, so it also works while the store is down.
"""

from collections.abc import Iterable, Sequence

from laststep_common.protocol.messages import SaveResult
from laststep_store.schema.records import Best, Policy, UploadAdvice


def is_timed(result: SaveResult) -> bool:
    """Returns whether a save was made for the timer or a hint, and so carries no metrics."""
    return result.save.reason in ("hint", "periodic")


def is_irreplaceable(result: SaveResult, policy: Policy, advice: UploadAdvice) -> bool:
    """Returns whether no newer save can stand in for this one: it is pinned, or may be the best."""
    save = result.save
    if save.step in policy.pinned_steps:
        return True
    # Only rank 0's metrics count, so a worker assumes that any `job.save` wins until it is told.
    if policy.best is None or is_timed(result):
        return False
    return save.ordinal >= advice.compared or save.ordinal in advice.contenders


def contenders(results: Iterable[SaveResult], best: Best) -> tuple[int, ...]:
    """Returns the numbers (`Save.ordinal`) of the saves that may become the best checkpoint."""
    rated = [result for result in results if not result.error and best.metric in result.metrics]
    if best.mode != "unknown":
        finite = [result for result in rated if not result.not_finite]
        rated = sorted(finite, key=lambda r: (best.badness(r.metrics), r.save.ordinal))[:1]
    return tuple(sorted({result.save.ordinal for result in rated}))


def replaces(newer: SaveResult, older: SaveResult) -> bool:
    """Returns whether a job that has `newer` as a checkpoint has no use for `older`."""
    if newer.save.ordinal <= older.save.ordinal or (newer.not_finite and not older.not_finite):
        return False
    return older.only_if_best or not newer.only_if_best


def superseded(waiting: Sequence[SaveResult], *, newest_only: bool) -> list[SaveResult]:
    """Returns the saves in `waiting` that need no upload, because a newer save replaces them.

    Unless `newest_only` is set, the save whose ordinal is a multiple of the highest power of two
    stays too, so that workers of different speeds upload the same one.
    """
    preferred = []
    if not newest_only:
        # A save that is kept only if it is the best must not crowd out the others, or they it.
        for kind in (False, True):
            alike = [result for result in waiting if result.only_if_best == kind]
            preferred += sorted(alike, key=_preference)[:1]
    return [
        result
        for result in waiting
        if result not in preferred and any(replaces(other, result) for other in reversed(waiting))
    ]


def _preference(result: SaveResult) -> str:
    """Returns the ordinal's bits reversed, which sorts multiples of higher powers of two first."""
    return f"{result.save.ordinal:064b}"[::-1]
