"""Corrects the count of lost steps when an attempt resumes a save that nobody had committed.

When an attempt ends, its steps after the last commit count as lost. If all its ranks had begun
another save, the next attempt may find it complete. Until then, `stepsUnconfirmed` counts those
steps.
"""

from collections.abc import Iterator

from laststep_operator.api.status import AttemptEnd, TrainingJobStatus
from laststep_operator.api.status.timeline import Span, read, write
from laststep_operator.plan import formatting
from laststep_operator.plan.actions import Event
from laststep_operator.plan.snapshot import JobSnapshot


def may_be_recovered(snapshot: JobSnapshot) -> bool:
    """Returns whether the next attempt might get back the steps that the ending attempt has lost.

    It might if every live worker had begun a save that is not committed, since that save may be
    complete.
    """
    checkpoint_state = snapshot.records.checkpoint_state
    if snapshot.path is None or checkpoint_state is None:
        return False
    return all(report.saves_begun > checkpoint_state.settled for report in snapshot.live_reports)


def confirm(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Returns the status with its count of lost steps made final, once the next attempt resumes.

    The count is lowered if that attempt resumes from a later save than the last committed one.
    """
    if not status.totals.steps_unconfirmed:
        return status
    end = next((each for each in reversed(status.history) if each.steps_lost), None)
    attempt, checkpoint_state = snapshot.attempt, snapshot.records.checkpoint_state
    has_chosen = (
        end
        and attempt
        and attempt.number > end.attempt
        and checkpoint_state
        and checkpoint_state.ready
    )
    if end and not has_chosen and not status.completion_time:
        return status
    resume = checkpoint_state.resume if has_chosen and checkpoint_state else None
    if end and resume and not resume.root and resume.step > end.step - end.steps_lost:
        status = _corrected(status, end, resume.step)
    totals = status.totals.model_copy(update={"steps_unconfirmed": 0})
    return status.model_copy(update={"totals": totals})


def events(snapshot: JobSnapshot, status: TrainingJobStatus) -> Iterator[Event]:
    """Yields the Event `Recovered` if this plan has lowered an attempt's count of lost steps."""
    before = {end.attempt: end.steps_lost for end in snapshot.job.status.history}
    for end in status.history:
        if end.steps_recovered and before.get(end.attempt, 0) > end.steps_lost:
            steps = formatting.count(end.steps_recovered, "step")
            message = f"Recovered {steps} from a save that attempt {end.attempt} had not committed"
            yield Event(f"recovered/{end.attempt}", "Recovered", message)


def _corrected(status: TrainingJobStatus, end: AttemptEnd, resumed: int) -> TrainingJobStatus:
    """Returns the status with fewer lost steps, after an attempt's uncommitted save was recovered.

    `end` is that attempt's entry in `status.history`, and `resumed` is the step of the save. The
    entry, the totals and the timeline are all corrected.
    """
    lost = max(end.step - resumed, 0)
    recovered = end.steps_lost - lost
    true_end = end.model_copy(
        update={
            "step": max(end.step, resumed),
            "steps_lost": lost,
            "steps_recovered": recovered,
            "message": f"{end.message}; the next attempt found a whole save of step {resumed}",
        }
    )
    totals = status.totals.model_copy(update={"steps_lost": status.totals.steps_lost - recovered})
    timeline = status.chronicle
    if timeline:
        spans = [
            span._replace(steps_lost=max(span.steps_lost - recovered, 0))
            if span.first <= end.attempt <= span.last
            else span
            for span in read(Span, timeline.attempts)
        ]
        timeline = timeline.model_copy(update={"attempts": write(spans)})
    history = [true_end if each is end else each for each in status.history]
    return status.model_copy(update={"history": history, "totals": totals, "chronicle": timeline})
