"""Answers questions about how far the current attempt has come, from its records in the store."""

from laststep_common.protocol.merging import merge_measures
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.api.status.totals import CountedProgress
from laststep_operator.plan.snapshot import JobSnapshot, moment
from laststep_store.schema.records import Outcome

# Larger totals are ignored, because a tenant can write any number into the store.
MAX_TOTAL = 1e15


def step(snapshot: JobSnapshot) -> int:
    """Returns the highest step count that the attempt is known to have reached."""
    checkpoint_state, status = snapshot.records.checkpoint_state, snapshot.job.status
    reported = reported_step(snapshot)
    saved = checkpoint_state.last.save.step if checkpoint_state and checkpoint_state.last else None
    resumed = (
        checkpoint_state.resume.step
        if checkpoint_state and checkpoint_state.ready and checkpoint_state.resume
        else None
    )
    protected = checkpoint_state.protected if checkpoint_state and checkpoint_state.ready else None
    copied = protected.save.step if protected else None
    known = [count for count in (reported, saved, resumed, copied) if count is not None]
    if known and status.goodput and status.goodput.booked:
        known.append(status.goodput.booked.step)
    if known and snapshot.attempt and status.phase != "Running":
        known += [end.step for end in status.history if end.attempt == snapshot.attempt.number]
    return max(known, default=status.step)


def saved_step(snapshot: JobSnapshot, *, with_rescue: bool = True) -> int | None:
    """Returns the step of the newest save that is durable, resumed, or held by the pods."""
    state = snapshot.records.checkpoint_state
    steps = [commit.step for commit in snapshot.records.history()[:1]]
    if state and state.resume and not (steps and state.resume.root):
        steps.append(state.resume.step)
    if state and state.protected:
        steps.append(state.protected.save.step)
    if (frequent := frequent_step(snapshot)) is not None:
        steps.append(frequent)
    rescue = snapshot.attempt.rescue if snapshot.attempt and with_rescue else None
    if rescue and rescue.stage == "over" and rescue.step is not None:
        steps.append(rescue.step)
    return max(steps, default=None)


def frequent_step(snapshot: JobSnapshot) -> int | None:
    """Returns the step up to which peers have copied every member's frequent saves, if they have.

    Reports are not written for each such save, so the peers may hold a later one.
    """
    reports = [report.frequent for report in snapshot.reports]
    # Once a pod has missed a save, the others delete the last one that it has copied.
    steps = [each.step for each in reports if each and each.step is not None and not each.problem]
    return min(steps) if steps and len(steps) == len(reports) else None


def reported_step(snapshot: JobSnapshot) -> int | None:
    """Returns the step count that the workers report, or None if none has reported one.

    That is the lowest count of the live sidecars. If all are down, their ranks have trained past
    the last reports, so the highest of those is taken.
    """
    if snapshot.live_reports:
        return min(report.step or 0 for report in snapshot.live_reports)
    return max(
        (report.step for report in snapshot.reports if report.step is not None), default=None
    )


def has_committed_end(snapshot: JobSnapshot) -> bool:
    """Returns whether the checkpoint that ends the training loop has been committed."""
    if (checkpoint_state := snapshot.records.checkpoint_state) is None:
        return False
    ends = [o.save.step for o in checkpoint_state.outcomes if o.save.end and not o.error]
    if resume := checkpoint_state.resume:
        stopped = resume.stop is not None and resume.stop.step <= resume.step
        ends += [resume.step] if resume.end or stopped else []
    # A run that was continued past an end has to end again.
    return bool(ends) and all((report.step or 0) <= max(ends) for report in snapshot.reports)


def awaits_resumed_save(snapshot: JobSnapshot) -> bool:
    """Returns whether the attempt resumed a save from the pods, and nothing is durable since."""
    state = snapshot.records.checkpoint_state
    if state is None or state.resume is None or state.resume.root:
        return False
    if any(outcome.kept and not outcome.error for outcome in state.outcomes):
        return False
    is_only_protected = state.protected is not None and state.protected.name == state.resume.name
    return is_only_protected or state.resume.name not in snapshot.records.commits


def failed_save(snapshot: JobSnapshot) -> Outcome | None:
    """Returns the attempt's latest failed save, or None if a later save has been committed."""
    outcomes = reversed(
        snapshot.records.checkpoint_state.outcomes if snapshot.records.checkpoint_state else ()
    )
    # A save that was superseded, or was not the best, says nothing about the storage.
    last = next((outcome for outcome in outcomes if outcome.error or outcome.kept), None)
    return last if last and last.error else None


def awaits_final_save(snapshot: JobSnapshot) -> bool:
    """Returns whether the training loop has ended, and its last steps are not committed yet."""
    checkpoint_state = snapshot.records.checkpoint_state
    has_ended = any(report.ended_at for report in snapshot.reports) or bool(
        checkpoint_state and checkpoint_state.last and checkpoint_state.last.save.end
    )
    # An attempt that resumes the final save has no save of its own to make.
    return awaits_resumed_save(snapshot) if has_committed_end(snapshot) else has_ended


def has_saved_for(snapshot: JobSnapshot, request_id: str) -> bool:
    """Returns whether a requested save, after which the ranks train on, has been committed."""
    rounds, checkpoint_state = snapshot.records.rounds, snapshot.records.checkpoint_state
    if not (rounds and checkpoint_state and request_id in rounds.answered):
        return False
    committed = max(
        (outcome.save.step for outcome in checkpoint_state.outcomes if outcome.kept), default=-1
    )
    requested = (each for each in rounds.decisions if each.saves and each.reason != "periodic")
    return all(decision.step <= committed for decision in requested)


def measured(snapshot: JobSnapshot, status: TrainingJobStatus) -> CountedProgress | None:
    """Returns the step, times and GPU energy that the attempt's ranks have reported so far.

    The result is None before the ranks begin to train. No value in it is lower than the one last
    recorded in `status.goodput.booked`, so the job's counters never fall.
    """
    booked = status.goodput.booked if status.goodput else None
    known = (
        snapshot.records.connected
        and snapshot.attempt
        and snapshot.attempt.number == status.attempts
    )
    if not (known and snapshot.passed_start_barrier):
        return booked
    booked = booked or nothing_booked(snapshot)
    measures = merge_measures([report.measures for report in snapshot.reports])
    step = reported_step(snapshot) or 0
    totals = {
        "step": step,
        "restore_seconds": measures.restore_seconds,
        "stall_seconds": measures.stall_seconds,
        "training_seconds": measures.training_seconds,
        "joules": sum(measures.joules.values()),
    }
    risen = {k: round(v, 6) for k, v in totals.items() if getattr(booked, k) < v < MAX_TOTAL}
    return booked.model_copy(update=risen)


def seconds_trained(snapshot: JobSnapshot, status: TrainingJobStatus) -> float:
    """Returns for how long the running attempt has trained, including its saves."""
    if (totals := measured(snapshot, status)) is None:
        return 0.0
    # Ranks that have yet to report a measure are timed from the start barrier.
    seconds = totals.training_seconds + totals.stall_seconds
    return round(seconds or max(snapshot.now - totals.since.timestamp(), 0.0), 3)


def nothing_booked(snapshot: JobSnapshot) -> CountedProgress:
    """Returns the starting point for counting the progress of an attempt that begins to train now.

    Its times and its energy are zero, and its step is the one from which the attempt resumes.
    """
    checkpoint_state = snapshot.records.checkpoint_state
    return CountedProgress(
        since=moment(snapshot.now),
        step=checkpoint_state.resume.step if checkpoint_state and checkpoint_state.resume else 0,
    )


def notice_save_seconds(snapshot: JobSnapshot) -> float | None:
    """Returns how long a save for a preemption notice should take, or None before one is timed.

    The ranks may exit once that save is protected. That needs every member to copy its shard to a
    peer, and a member that stays. Otherwise they wait until the save is durable.
    """
    metrics = snapshot.records.save_metrics
    all_copy = all(r.copies is not None and not r.unprotected for r in snapshot.reports)
    one_stays = any(pod and snapshot.is_staying(pod) for pod in snapshot.members)
    if metrics.last_protect_seconds is not None and all_copy and one_stays:
        return metrics.last_protect_seconds
    return metrics.last_save_seconds
