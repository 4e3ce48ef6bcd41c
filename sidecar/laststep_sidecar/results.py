"""Merges the results of one save: first those of a worker's ranks, then those of all workers."""

from collections.abc import Sequence
from dataclasses import replace

from laststep_common.protocol.messages import MAX_TEXT_LENGTH, REASONS, SaveResult


class Conflict(Exception):
    """The ranks did not make the same saves, which only the training script can have caused."""


def find(results: Sequence[SaveResult], ordinal: int) -> SaveResult | None:
    """Returns the result of the attempt's save number `ordinal`, if `results` has it."""
    return next((result for result in results if result.save.ordinal == ordinal), None)


def merge(parts: Sequence[SaveResult | None]) -> SaveResult | None:
    """Combines each rank's or worker's result of one save. Returns `None` while any is missing.

    The save has failed if any part has. The metrics are those of the first part, which is rank 0's.
    Raises `Conflict` if the parts are not of the same save.
    """
    present = [part for part in parts if part is not None]
    saves = {part.save for part in present}
    # The reason is only a label, and ranks of two releases may know it by different names.
    if len({replace(save, reason="manual") for save in saves}) > 1:
        ordered = sorted(saves, key=lambda save: (save.step, save.reason))
        points = ", ".join(f"step {save.step} ({save.reason})" for save in ordered[:8])
        raise Conflict(
            f"the ranks saved at different points: {points}. All ranks must run the same number of "
            f"steps, and make the same calls of job.save() and job.finish()"
        )
    if not present or len(present) < len(parts):
        return None
    first = present[0]
    # A real failure must show, even if another worker has given the same save up.
    failures = [part.error for part in present if part.error and not part.superseded]
    errors = failures or [part.error for part in present if part.error][:1]
    stops = [part.stop for part in present if part.stop]
    return SaveResult(
        save=min(saves, key=lambda save: REASONS.index(save.reason)),
        error="; ".join(errors)[:MAX_TEXT_LENGTH] or None,
        files=tuple(file for part in present for file in part.files),
        seconds=max(part.seconds for part in present),
        stall_seconds=max(part.stall_seconds for part in present),
        stop=min(stops, key=lambda stop: stop.step, default=None),
        metrics=first.metrics,
        only_if_best=first.only_if_best,
        train_state=first.train_state,
        not_finite=next((part.not_finite for part in present if part.not_finite), None),
        permanent=any(part.permanent for part in present),
        staged=all(part.staged for part in present),
        superseded=not failures and any(part.superseded for part in present),
    )


def check_ends(ended_at: Sequence[int], steps: Sequence[int]) -> None:
    """Raises `Conflict` if one rank has left its training loop and another has trained further.

    `ended_at` holds the steps at which ranks left the loop, and `steps` the workers' current steps.
    """
    if ended_at and (furthest := max([*ended_at, *steps])) > min(ended_at):
        raise Conflict(
            f"the ranks ended at different counts: one left its loop at step {min(ended_at)}, "
            f"and another has reached step {furthest}. All ranks must run the same number of steps"
        )
