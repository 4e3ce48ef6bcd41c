"""Corrects an attempt's count of lost steps, once it is known what the next attempt resumes.

When an attempt ends, its steps after the last save that is known to be in the storage or in peers
count as lost. That count can be too high: the next attempt may find a later save complete. Until
then, `stepsUnconfirmed` counts those steps. It can also be too low: a save in peers may be lost
before it is durable. Until then, `assumedResume` names that save.
"""

from collections.abc import Iterator

from laststep_common.protocol.messages import MAX_TEXT_LENGTH
from laststep_operator.api.status import AttemptEnd, TrainingJobStatus
from laststep_operator.api.status.timeline import Span, read, write
from laststep_operator.api.status.totals import AssumedResume, Totals
from laststep_operator.plan import formatting, progress
from laststep_operator.plan.actions import Event
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.records import CheckpointState


def count(snapshot: JobSnapshot, totals: Totals, end: AttemptEnd) -> Totals:
    """Returns the totals with the steps that `end` has lost, and with what may yet change them."""
    update: dict[str, object] = {"steps_lost": totals.steps_lost + end.steps_lost}
    if end.steps_lost:
        update["steps_unconfirmed"] = end.steps_lost if _may_be_recovered(snapshot, end) else 0
    if assumed := _assumed_resume(snapshot, end):
        update["assumed_resume"] = assumed
    return totals.model_copy(update=update)


def confirm(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Returns the status with its count of lost steps made final, if that can be done yet.

    It can once a later attempt has chosen its checkpoint, or the job has finished.
    """
    return _confirm_resume(snapshot, _confirm_recovery(snapshot, status))


def events(snapshot: JobSnapshot, status: TrainingJobStatus) -> Iterator[Event]:
    """Yields `Recovered` if this plan has lowered a count, or `CheckpointLost` if it rose."""
    before = {end.attempt: end.steps_lost for end in snapshot.job.status.history}
    for end in status.history:
        if end.steps_recovered and before.get(end.attempt, 0) > end.steps_lost:
            steps = formatting.count(end.steps_recovered, "step")
            message = f"Recovered {steps} from a save that attempt {end.attempt} had not committed"
            yield Event(f"recovered/{end.attempt}", "Recovered", message)
    if (more := status.totals.steps_unprotected - snapshot.job.status.totals.steps_unprotected) > 0:
        message = (
            "A protected checkpoint did not become durable and is not resumed, "
            f"which costs {formatting.count(more, 'more step')}"
        )
        key = f"checkpoint-lost/{status.totals.steps_unprotected}"
        yield Event(key, "CheckpointLost", message, "Warning")


def _may_be_recovered(snapshot: JobSnapshot, end: AttemptEnd) -> bool:
    """Returns whether the next attempt might get back the steps that the ending attempt has lost.

    It might if every live worker had begun a later save than the one that the count relies on,
    since that save may be complete. It also might if the ranks have made frequent saves.
    """
    state = snapshot.records.checkpoint_state
    if snapshot.path is None or state is None:
        return False
    has_budget = snapshot.attempt is not None and snapshot.attempt.policy.frequent_budget > 0
    if any(each.frequent and (has_budget or each.frequent.step) for each in snapshot.reports):
        return True
    counted = state.settled
    if protected := state.protected:
        if protected.save.step > end.step - end.steps_lost:
            return True
        if not state.resume or state.resume.name != protected.name:
            counted = max(counted, protected.save.ordinal + 1)
    return all(report.saves_begun > counted for report in snapshot.live_reports)


def _assumed_resume(snapshot: JobSnapshot, end: AttemptEnd) -> AssumedResume | None:
    """Returns the checkpoint on which the count in `end` relies, if that is not durable."""
    attempt, state = snapshot.attempt, snapshot.records.checkpoint_state
    if not (attempt and attempt.number == end.attempt and state and state.ready):
        return None
    resumed = state.resume.step if state.resume else 0
    durable = _durable_step(snapshot, resumed if state.resume and state.resume.root else 0)
    protected = state.protected.save.step if state.protected else resumed
    step = min(max(protected, progress.saved_step(snapshot) or 0), end.step - end.steps_lost)
    if step <= durable or end.cause == "Completed":
        return None
    return AssumedResume(
        attempt=end.attempt, step=step, durable_step=durable, rollback=_last_rollback(state)
    )


def _confirm_recovery(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Settles `stepsUnconfirmed`, and lowers the count if a later save than assumed is resumed."""
    if not status.totals.steps_unconfirmed:
        return status
    end = next((each for each in reversed(status.history) if each.steps_lost), None)
    state = _state_after(snapshot, end.attempt) if end else None
    if end and not state and not status.completion_time:
        return status
    resume = state.resume if state else None
    if end and resume and not resume.root and resume.step > end.step - end.steps_lost:
        recovered = end.steps_lost - max(end.step - resume.step, 0)
        note = f"the next attempt found a whole save of step {resume.step}"
        step = max(end.step, resume.step)
        status = _corrected(
            status, end.attempt, -recovered, note, step=step, steps_recovered=recovered
        )
    return _with_totals(status, steps_unconfirmed=0)


def _confirm_resume(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Settles `assumedResume`, and raises the count if the job is left with an older checkpoint."""
    if (assumed := status.totals.assumed_resume) is None:
        return status
    if state := _state_after(snapshot, assumed.attempt):
        kept = state.resume.step if state.resume else 0
        # A job with no checkpoint of its own goes back to `initFrom` without being asked to.
        starts_anew = state.resume and state.resume.root and status.last_checkpoint
        if starts_anew or _last_rollback(state) not in ("", assumed.rollback):
            kept = assumed.step
    elif status.completion_time:
        kept = _durable_step(snapshot, assumed.durable_step)
    else:
        return status
    if (more := assumed.step - max(kept, 0)) > 0:
        note = f"the save of step {assumed.step} was only in the pods, and is lost"
        status = _corrected(status, assumed.attempt, more, note)
        status = _with_totals(status, steps_unprotected=status.totals.steps_unprotected + more)
    return _with_totals(status, assumed_resume=None)


def _state_after(snapshot: JobSnapshot, number: int) -> CheckpointState | None:
    """Returns the record of a later attempt than `number`, if it has chosen its checkpoint."""
    attempt, state = snapshot.attempt, snapshot.records.checkpoint_state
    return state if attempt and attempt.number > number and state and state.ready else None


def _durable_step(snapshot: JobSnapshot, default: int) -> int:
    """Returns the step of the newest committed checkpoint, or `default` if there is none."""
    return next((commit.step for commit in snapshot.records.history()), default)


def _last_rollback(state: CheckpointState) -> str:
    """Returns a text that identifies the last rollback in the checkpoint path, or is empty."""
    rollback = state.rollback
    return f"{rollback.step}/{rollback.id}"[:MAX_TEXT_LENGTH] if rollback else ""


def _corrected(
    status: TrainingJobStatus, attempt: int, change: int, note: str, **fields: int
) -> TrainingJobStatus:
    """Returns the status with `change` added to the lost steps of the attempt with that number.

    The totals, the timeline and the attempt's entry in `status.history` are all corrected. That
    entry also gets `note` after its message, and the values in `fields`.
    """
    # Containers that crashed before the attempt began have its number too, in earlier entries.
    end = next((each for each in reversed(status.history) if each.attempt == attempt), None)
    history = status.history
    if end:
        update = {"steps_lost": end.steps_lost + change, "message": f"{end.message}; {note}"}
        true_end = end.model_copy(update=update | fields)
        history = [true_end if each is end else each for each in history]
    if timeline := status.chronicle:
        spans = [
            span._replace(steps_lost=max(span.steps_lost + change, 0))
            if span.first <= attempt <= span.last
            else span
            for span in read(Span, timeline.attempts)
        ]
        timeline = timeline.model_copy(update={"attempts": write(spans)})
    status = status.model_copy(update={"history": history, "chronicle": timeline})
    return _with_totals(status, steps_lost=status.totals.steps_lost + change)


def _with_totals(status: TrainingJobStatus, **fields: object) -> TrainingJobStatus:
    """Returns the status with the given fields of `status.totals` set."""
    return status.model_copy(update={"totals": status.totals.model_copy(update=fields)})
