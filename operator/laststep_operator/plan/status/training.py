"""Copies a job's step, metrics and checkpoints from the store's records into its status."""

import itertools
from collections.abc import Sequence
from typing import Any

from laststep_common.protocol.messages import MAX_METRICS, MAX_SECTIONS, MAX_TEXT_LENGTH
from laststep_operator.api.status import CheckpointStatus, TrainingJobStatus
from laststep_operator.plan import progress
from laststep_operator.plan.snapshot import JobSnapshot, moment
from laststep_store.schema.records import Commit, Report, best_of

_MAX_KEY_LENGTH = 128


def observe(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Returns the status with the current attempt's step, metrics and checkpoints.

    A checkpoint of a higher step than before also resets `status.recentFailures`. A protected one
    does so only beyond the steps of all earlier attempts. Otherwise a job that keeps losing it, and
    saving the same step again, would never give up.
    """
    attempt, records = snapshot.attempt, snapshot.records
    if attempt is None or attempt.number != status.attempts:
        return status
    update: dict[str, Any] = {"step": progress.step(snapshot)}
    update |= _metrics(snapshot.live_reports) or _metrics(snapshot.reports)
    if snapshot.reports and snapshot.reports[0].step is not None:
        counters = _bounded(snapshot.reports[0].train_state, MAX_METRICS)
        update["train_state"] = {name: str(value).lower() for name, value in counters.items()}
    if records.watchdog_state:
        longest = status.longest_seconds | records.watchdog_state.longest_seconds
        update["longest_seconds"] = _bounded(longest, 2 * MAX_SECTIONS)
    if (reason := _stop_reason(snapshot)) is not None:
        update["stop_reason"] = reason[:MAX_TEXT_LENGTH]
    if (checkpoint_state := records.checkpoint_state) and checkpoint_state.ready:
        history = records.settled_history(checkpoint_state)
        if history:
            best = best_of(history, attempt.policy.best)
            update["last_checkpoint"] = _checkpoint(snapshot, history[0])
            update["best_checkpoint"] = _checkpoint(snapshot, best) if best else None
            if history[0].step > (status.last_checkpoint.step if status.last_checkpoint else 0):
                update["recent_failures"] = 0
        protected, furthest = checkpoint_state.protected, _furthest_step(status)
        if protected and status.phase == "Running" and protected.save.step > furthest:
            update["recent_failures"] = 0
    return status.model_copy(update=update)


def inherited_commits(snapshot: JobSnapshot) -> list[Commit]:
    """Returns the saves of earlier attempts that this one has newly committed, oldest first.

    They have no `Outcome`, so they are found by comparing with the stored `status.lastCheckpoint`.
    """
    state, before = snapshot.records.checkpoint_state, snapshot.job.status
    # Before the job has trained, every checkpoint in its path is of an earlier run.
    if not (state and state.ready and _furthest_step(before)):
        return []
    known = before.last_checkpoint.step if before.last_checkpoint else -1
    commits = reversed(snapshot.records.settled_history(state))
    return [each for each in commits if each.sequence < state.first_sequence and each.step > known]


def _furthest_step(status: TrainingJobStatus) -> int:
    """Returns the highest step that any ended attempt has reached."""
    return status.goodput.furthest_step if status.goodput else 0


def _metrics(reports: Sequence[Report]) -> dict[str, Any]:
    """Returns the status's metric fields. NaN or infinity on any worker overrides a value."""
    not_finite = {
        name: text
        for report in reversed(reports)
        for name, text in report.not_finite_metrics.items()
        if len(name) <= _MAX_KEY_LENGTH and text in ("nan", "inf", "-inf")
    }
    finite = {k: v for r in reversed(reports) for k, v in r.metrics.items() if k not in not_finite}
    if not (finite or not_finite):
        return {}
    return {
        "metrics": _bounded(finite, MAX_METRICS),
        "not_finite_metrics": dict(itertools.islice(not_finite.items(), MAX_METRICS)),
    }


def _stop_reason(snapshot: JobSnapshot) -> str | None:
    """Returns the reason given to `job.stop` or `laststep stop`, once a stop has been decided."""
    rounds, checkpoint_state = snapshot.records.rounds, snapshot.records.checkpoint_state
    if checkpoint_state and checkpoint_state.resume and checkpoint_state.resume.stop:
        return checkpoint_state.resume.stop.reason
    return next((d.stop for d in rounds.decisions if d.stop is not None), None) if rounds else None


def _checkpoint(snapshot: JobSnapshot, commit: Commit) -> CheckpointStatus:
    """Returns a committed checkpoint in the form in which the status shows it."""
    return CheckpointStatus(
        uuid=commit.uuid,
        step=commit.step,
        reason=commit.reason,
        timestamp=moment(commit.timestamp),
        directory=f"{snapshot.path}/{commit.name}",
        metrics=_bounded(commit.metrics, MAX_METRICS),
        not_finite=commit.not_finite and commit.not_finite[:MAX_TEXT_LENGTH],
    )


def _bounded(numbers: dict[str, Any], most: int) -> dict[str, Any]:
    """Returns the first `most` entries of `numbers` that have a short name and a finite value.

    The job's pods report these numbers, and must not be able to make the status huge or invalid.
    """
    usable = (
        (name, value)
        for name, value in numbers.items()
        if len(name) <= _MAX_KEY_LENGTH and abs(value) < float("inf")
    )
    return dict(itertools.islice(usable, most))
