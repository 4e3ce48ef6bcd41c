"""Keeps the counters in `status.totals`, from which the job's Prometheus metrics are made.

Each counter rises in the same status write that records its cause, and so rises only once.
"""

from collections.abc import Mapping
from typing import get_args

from laststep_operator.api.status import AttemptEnd, TrainingJobStatus
from laststep_operator.api.status.totals import NoticeOutcome, NoticeSource, Totals
from laststep_operator.plan import progress
from laststep_operator.plan.preemption.save_requests import NOTICE
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_operator.plan.status import goodput, lost_steps
from laststep_store.schema.records import Request

# The metric's `source` label for each `Request.notice_kind`.
_SOURCES: dict[str, NoticeSource] = {each: each for each in get_args(NoticeSource)}
_SOURCES["shutdown"] = "condition"
_LONGEST_MARGIN_SECONDS = 1e9


def observe(
    snapshot: JobSnapshot, status: TrainingJobStatus, requests: Mapping[str, Request | None]
) -> TrainingJobStatus:
    """Returns the status with the job's lifetime counters in `status.totals` brought up to date.

    They count lost steps, hangs, notices, restores and energy. `requests` has the save requests by
    kind, and is empty if no attempt was running. Call it before `goodput.observe`, which marks the
    ranks' latest measurements as counted.
    """
    end, totals = goodput.new_end(snapshot, status), status.totals
    if end:
        totals = totals.model_copy(update={"hangs": totals.hangs + (end.cause == "Hung")})
        totals = lost_steps.count(snapshot, totals, end)
    if requests or end:
        totals = _with_notice(snapshot, totals, requests.get(NOTICE), end)
    if snapshot.job.status.phase == "Running" or status.attempts > snapshot.job.status.attempts:
        totals = _with_measures(snapshot, status, totals)
    return status if totals == status.totals else status.model_copy(update={"totals": totals})


def _with_notice(
    snapshot: JobSnapshot, totals: Totals, notice: Request | None, end: AttemptEnd | None
) -> Totals:
    """Returns the totals with a preemption notice counted by its source and its outcome.

    `notice` is the save request for it, and `end` is the attempt's end, if it has just ended. Until
    the outcome is known, only the source is kept, in `openNotice`. Notices that overlap in time
    count as one.
    """
    source = totals.open_notice
    if source is None and notice and notice.causes:
        source = _SOURCES.get(notice.notice_kind, "other")
    elif source is None and end and end.cause == "Preempted":
        source = "sigterm"  # The sidecars have answered a SIGTERM, and the pod is gone.
    if source is None or (notice and not end):
        return totals.model_copy(update={"open_notice": source})
    outcome = _outcome(snapshot, end)
    counts = totals.notices.get(source, {})
    notices = {**totals.notices, source: {**counts, outcome: counts.get(outcome, 0) + 1}}
    margin = _margin(snapshot, notice)
    return totals.model_copy(
        update={
            "open_notice": None,
            "notices": notices,
            "notice_margin_seconds": totals.notice_margin_seconds if margin is None else margin,
        }
    )


def _outcome(snapshot: JobSnapshot, end: AttemptEnd | None) -> NoticeOutcome:
    """Returns a notice's outcome for the metrics: `saved`, `missed`, `forwarded` or `withdrawn`.

    `end` is how the attempt ended, or None if it trains on. `forwarded` means that the ranks had
    not begun to train, and got a signal instead.
    """
    if end is None:
        return "withdrawn"
    if snapshot.records.rounds and snapshot.records.rounds.gate == "dismissed":
        return "forwarded"
    return "missed" if end.steps_lost else "saved"


def _margin(snapshot: JobSnapshot, notice: Request | None) -> float | None:
    """Returns how many seconds were left to a notice's deadline when the job's save was safe.

    That is when it was handed over or committed. The result is negative for a late save, and None
    if there was none for the notice.
    """
    checkpoint_state = snapshot.records.checkpoint_state
    if not (checkpoint_state and notice and notice.deadline):
        return None
    # A commit from before the request was for an earlier notice, unless the sidecars saved on a
    # SIGTERM before the operator saw the notice.
    commits = [
        outcome.time
        for outcome in checkpoint_state.outcomes
        if outcome.kept and (outcome.save.interrupts or outcome.time >= notice.since)
    ]
    if handed_over := checkpoint_state.handed_over:
        commits = [handed_over.time]
    if not commits:
        return None
    margin = notice.deadline - commits[-1]
    return round(margin, 3) if abs(margin) < _LONGEST_MARGIN_SECONDS else None


def _with_measures(snapshot: JobSnapshot, status: TrainingJobStatus, totals: Totals) -> Totals:
    """Returns the totals with newly used GPU energy added, and a new checkpoint restore counted."""
    if (now := progress.measured(snapshot, status)) is None:
        return totals
    booked, checkpoint_state = (
        status.goodput.booked if status.goodput else None,
        snapshot.records.checkpoint_state,
    )
    if (
        now.restore_seconds
        and not (booked and booked.restore_seconds)
        and checkpoint_state
        and checkpoint_state.resume
    ):
        totals = totals.model_copy(update={"restores": totals.restores + 1})
    if used := now.joules - (booked.joules if booked else 0.0):
        totals = totals.model_copy(update={"joules": round((totals.joules or 0.0) + used, 3)})
    return totals
