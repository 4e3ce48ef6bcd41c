"""What the records say of how far the job has come."""

import itertools
from collections.abc import Sequence
from typing import Any

from laststep_operator.api.status import CheckpointStatus, TrainingJobStatus
from laststep_operator.plan.snapshot import Scene, moment
from laststep_protocol.messages import MAX_METRICS, MAX_SECTIONS, MAX_TEXT_LENGTH
from laststep_store.schema.records import Commit, Outcome, Report, best_of

_MAX_KEY_LENGTH = 128


def step(scene: Scene) -> int:
    """Return the count of steps that the attempt is known to have reached."""
    ledger, status = scene.records.ledger, scene.job.status
    reported = reported_step(scene)
    saved = ledger.last.save.step if ledger and ledger.last else None
    resumed = ledger.resume.step if ledger and ledger.ready and ledger.resume else None
    known = [count for count in (reported, saved, resumed) if count is not None]
    if known and status.goodput and status.goodput.booked:
        known.append(status.goodput.booked.step)
    if known and scene.attempt and status.phase != "Running":
        known += [end.step for end in status.history if end.attempt == scene.attempt.number]
    return max(known, default=status.step)


def reported_step(scene: Scene) -> int | None:
    """Return the workers' count. The ranks of a sidecar that is away are past its last report."""
    if scene.live_reports:
        return min(report.step or 0 for report in scene.live_reports)
    return max((report.step for report in scene.reports if report.step is not None), default=None)


def has_committed_end(scene: Scene) -> bool:
    if (ledger := scene.records.ledger) is None:
        return False
    ends = [o.save.step for o in ledger.outcomes if o.save.end and not o.error]
    if resume := ledger.resume:
        stopped = resume.stop is not None and resume.stop.step <= resume.step
        ends += [resume.step] if resume.end or stopped else []
    # A run that was continued past an end has to end again.
    return bool(ends) and all((report.step or 0) <= max(ends) for report in scene.reports)


def failed_save(scene: Scene) -> Outcome | None:
    """Return the attempt's latest save that failed, unless another has been committed since."""
    outcomes = reversed(scene.records.ledger.outcomes if scene.records.ledger else ())
    # One that was superseded, or was not the best, says nothing about the storage.
    last = next((outcome for outcome in outcomes if outcome.error or outcome.kept), None)
    return last if last and last.error else None


def awaits_final_save(scene: Scene) -> bool:
    """Return whether the loop has ended, and its last steps are not committed yet."""
    ledger = scene.records.ledger
    has_ended = any(report.ended_at for report in scene.reports) or bool(
        ledger and ledger.last and ledger.last.save.end
    )
    return has_ended and not has_committed_end(scene)


def has_saved_for(scene: Scene, request_id: str) -> bool:
    """Return whether a save has been committed for a request that does not interrupt."""
    rounds, ledger = scene.records.rounds, scene.records.ledger
    if not (rounds and ledger and request_id in rounds.answered):
        return False
    committed = max((outcome.save.step for outcome in ledger.outcomes if outcome.kept), default=-1)
    requested = (each for each in rounds.decisions if each.saves and each.reason != "periodic")
    return all(decision.step <= committed for decision in requested)


def observe(scene: Scene, status: TrainingJobStatus) -> TrainingJobStatus:
    attempt, records = scene.attempt, scene.records
    if attempt is None or attempt.number != status.attempts:
        return status
    update: dict[str, Any] = {"step": step(scene)}
    update |= _metrics(scene.live_reports) or _metrics(scene.reports)
    if scene.reports and scene.reports[0].step is not None:
        counters = _bounded(scene.reports[0].train_state, MAX_METRICS)
        update["train_state"] = {name: str(value).lower() for name, value in counters.items()}
    if records.pulse:
        longest = status.longest_seconds | records.pulse.longest_seconds
        update["longest_seconds"] = _bounded(longest, 2 * MAX_SECTIONS)
    if (reason := _stop_reason(scene)) is not None:
        update["stop_reason"] = reason[:MAX_TEXT_LENGTH]
    if (ledger := records.ledger) and ledger.ready:
        history = records.settled_history(ledger)
        if history:
            best = best_of(history, attempt.policy.best)
            update["last_checkpoint"] = _checkpoint(scene, history[0])
            update["best_checkpoint"] = _checkpoint(scene, best) if best else None
            if history[0].step > (status.last_checkpoint.step if status.last_checkpoint else 0):
                update["recent_failures"] = 0
    return status.model_copy(update=update)


def _metrics(reports: Sequence[Report]) -> dict[str, Any]:
    """Return the status's metrics. One that is not finite on any worker is shown as that."""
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


def _stop_reason(scene: Scene) -> str | None:
    rounds, ledger = scene.records.rounds, scene.records.ledger
    if ledger and ledger.resume and ledger.resume.stop:
        return ledger.resume.stop.reason
    return next((d.stop for d in rounds.decisions if d.stop is not None), None) if rounds else None


def _checkpoint(scene: Scene, commit: Commit) -> CheckpointStatus:
    return CheckpointStatus(
        uuid=commit.uuid,
        step=commit.step,
        reason=commit.reason,
        timestamp=moment(commit.timestamp),
        directory=f"{scene.path}/{commit.name}",
        metrics=_bounded(commit.metrics, MAX_METRICS),
        not_finite=commit.not_finite and commit.not_finite[:MAX_TEXT_LENGTH],
    )


def _bounded(numbers: dict[str, Any], most: int) -> dict[str, Any]:
    """A tenant can write anything into the store, and status has to stay small and valid."""
    usable = (
        (name, value)
        for name, value in numbers.items()
        if len(name) <= _MAX_KEY_LENGTH and abs(value) < float("inf")
    )
    return dict(itertools.islice(usable, most))
