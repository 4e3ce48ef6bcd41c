"""Decides which saves a worker skips when the ranks save faster than it can upload.

A checkpoint needs every worker's files. If each worker simply uploaded its newest save whenever it
was free, workers of different speeds would pick different saves, and none would ever be complete.
So besides the newest, each keeps the save whose ordinal is divisible by the highest power of two:
of saves 5 to 9, it keeps 8 and 9. A worker that gets at most n new saves during one upload
therefore uploads every multiple of the first power of two above n, and so do all faster workers.
That needs no communication, so it also works while the store is down.
"""

from collections.abc import Iterable, Sequence

from laststep_common.protocol.messages import SaveResult
from laststep_store.schema.records import Best, Policy, UploadAdvice


def is_timed(result: SaveResult) -> bool:
    """Returns whether a save was made for `checkpoint.every` or for a hint of a preemption.

    Such a save has no metrics, so it cannot become the best checkpoint.
    """
    return result.save.reason in ("hint", "periodic")


def is_irreplaceable(result: SaveResult, policy: Policy, advice: UploadAdvice) -> bool:
    """Returns whether a save must be uploaded even if a newer one is waiting.

    It must if the spec pins its step, or if it may become the best checkpoint. `advice` is the
    coordinator's list of the saves that may.
    """
    save = result.save
    if save.step in policy.pinned_steps:
        return True
    # Only rank 0's metrics count, so a worker assumes that any `job.save` wins until it is told.
    if policy.best is None or is_timed(result):
        return False
    return save.ordinal >= advice.compared or save.ordinal in advice.contenders


def contenders(results: Iterable[SaveResult], best: Best) -> tuple[int, ...]:
    """Returns the ordinals of those saves in `results` that may become the best checkpoint.

    That is the one with the best value of the metric in `best`. If only a later release knows the
    rule's `mode`, it is every save that has the metric.
    """
    rated = [result for result in results if not result.error and best.metric in result.metrics]
    if best.mode != "unknown":
        finite = [result for result in rated if not result.not_finite]
        rated = sorted(finite, key=lambda r: (best.badness(r.metrics), r.save.ordinal))[:1]
    return tuple(sorted({result.save.ordinal for result in rated}))


def replaces(newer: SaveResult, older: SaveResult) -> bool:
    """Returns whether the save `newer` makes the save `older` unnecessary.

    It must have been made later. A save that holds NaN or infinity does not replace a finite one,
    and one made with `only_if_best` does not replace an ordinary one.
    """
    if newer.save.ordinal <= older.save.ordinal or (newer.not_finite and not older.not_finite):
        return False
    return older.only_if_best or not newer.only_if_best


def superseded(waiting: Sequence[SaveResult], *, newest_only: bool) -> list[SaveResult]:
    """Returns the saves in `waiting` that need no upload, because a newer save replaces them.

    Unless `newest_only` is set, the save whose ordinal is divisible by the highest power of two is
    also uploaded. All workers use that rule, so those of different speeds still upload a common
    save.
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
    """Returns a sort key that puts first the save whose ordinal has the highest power of two in it.

    For example, 8 comes before 4, 4 before 6, and 6 before 7. The key is the ordinal's bits
    reversed.
    """
    return f"{result.save.ordinal:064b}"[::-1]
