"""Keeps in the status what resumed ranks have found: edits of the script, and inexact resumes.

A sidecar's report lasts only for one attempt, so only the status keeps them to the job's end.
"""

from collections.abc import Iterator

from laststep_common.protocol.merging import distinct_edits, earliest_differences
from laststep_common.protocol.messages import MAX_FINDING_LENGTH, MAX_FINDINGS, MAX_ITEM_LENGTH
from laststep_operator.api.status import ResumeDifference, ScriptEdit, TrainingJobStatus
from laststep_operator.plan import formatting
from laststep_operator.plan.actions import Event
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_operator.plan.status import conditions

DIFFERS = "ResumeDiffers"
_MAX_COUNT = 2**53


def observe(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Returns the status with the script edits and resume differences that the ranks report."""
    if snapshot.attempt is None:
        return status
    edits = _edits(snapshot, snapshot.attempt.number, status.edits)
    differences = _differences(snapshot, snapshot.attempt.number, status.differences)
    if (edits, differences) != (status.edits, status.differences):
        status = status.model_copy(update={"edits": edits, "differences": differences})
    if not differences:
        return status
    message = formatting.some([describe_difference(each) for each in differences])
    return conditions.with_condition(status, snapshot.now, DIFFERS, True, "NotExact", message)


def events(status: TrainingJobStatus) -> Iterator[Event]:
    """Yields an Event for each entry of `status.edits` and `status.differences`.

    Those list what a user has changed in the script, and what a resume did not restore exactly.
    """
    for edit in status.edits:
        key = f"edit/{edit.attempt}/{edit.item}/{edit.message}"
        yield Event(key, "Edited", f"The script was edited: {describe_edit(edit)}")
    for difference in status.differences:
        message = f"The resume is not exact: {describe_difference(difference)}"
        yield Event(f"differs/{difference.item}", DIFFERS, message, "Warning")


def describe_edit(edit: ScriptEdit) -> str:
    """Returns a line for users about an edit of the script that a resume has found."""
    return f"{edit.item} (attempt {edit.attempt}): {edit.message}"


def describe_difference(difference: ResumeDifference) -> str:
    """Returns a line for users about a step that differed when it was trained again."""
    place = f"attempt {difference.attempt}, rank {difference.rank}"
    return f"{difference.item} at step {difference.step} ({place}): {difference.message}"


def _edits(snapshot: JobSnapshot, attempt: int, known: list[ScriptEdit]) -> list[ScriptEdit]:
    """Returns the new value of `status.edits`, the changes to the script that resumes have noticed.

    `known` is the old value. Edits that the ranks of attempt number `attempt` report are appended,
    unless they are listed already.
    """
    reported = (edit for report in snapshot.reports for edit in report.edits[:MAX_FINDINGS])
    seen = {(each.item, each.message) for each in known}
    new = [
        ScriptEdit(**vars(each), attempt=attempt)
        for each in distinct_edits(reported)
        if _fits(each.item, each.message) and (each.item, each.message) not in seen
    ]
    # An attempt's edits push out only those of earlier attempts. Otherwise the ones that were
    # pushed out would come back as new, and the status would change for ever.
    free = max(MAX_FINDINGS - sum(each.attempt == attempt for each in known), 0)
    return [*known, *new[:free]][-MAX_FINDINGS:]


def _differences(
    snapshot: JobSnapshot, attempt: int, known: list[ResumeDifference]
) -> list[ResumeDifference]:
    """Returns the new value of `status.differences`, which lists what resumes did not restore.

    `known` is the old value. Only the first difference in each item, such as the model, is kept,
    since later ones may follow from it.
    """
    reported = (
        each
        for report in snapshot.reports
        for each in report.differences[:MAX_FINDINGS]
        if _fits(each.item, each.message, each.step, each.rank)
    )
    items = {each.item for each in known}
    new = [
        ResumeDifference(**vars(each), attempt=attempt)
        for each in earliest_differences(reported)
        if each.item not in items
    ]
    return [*known, *new][:MAX_FINDINGS]


def _fits(item: str, message: str, *counts: int) -> bool:
    """Returns whether a reported edit or resume difference is small enough for the status.

    It comes from the store, to which a job's pods can write anything.
    """
    is_short = len(item) <= MAX_ITEM_LENGTH and len(message) <= MAX_FINDING_LENGTH
    return is_short and all(0 <= count < _MAX_COUNT for count in counts)
