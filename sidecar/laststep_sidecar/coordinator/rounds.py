"""The coordinator's side of the round protocol, as one pure function.

A round picks the sync step for whatever the ranks cannot know alone. It opens for all that is
pending, collects each worker's highest fence, and decides the highest of those: no rank can be
past that step. Opening, deciding and aborting are all a compare-and-swap on one record, so
everyone sees one outcome. `laststep._runtime.sync_state` is the other side.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from laststep_common.protocol.messages import REASONS, Decision, Reason, Stop
from laststep_sidecar.coordinator import schedule
from laststep_store.schema.records import Attempt, CheckpointState, Report, Request, Rounds

ROUND_SECONDS = 10.0
MAX_URGENT_BACKOFF_SECONDS = 4.0
MAX_BACKOFF_SECONDS = 120.0
MAX_SAVE_BACKOFF_SECONDS = 30.0
# The least time between another round and one that only sets `max_unsaved_steps`.
RESCHEDULE_SECONDS = 30.0
# For the operator to make a handover of a SIGTERM. The job has saved meanwhile.
OPERATOR_PATIENCE_SECONDS = 3.0
# What a SIGTERM leaves when the operator has given it no deadline: Kubernetes' default.
ASSUMED_GRACE_SECONDS = 30.0
# A drain's evictions follow its cordon at once, and one save serves for both.
HINT_PATIENCE_SECONDS = 1.0


@dataclass(frozen=True)
class RoundInputs:
    attempt: Attempt
    checkpoint_state: CheckpointState | None
    reports: Sequence[Report]
    requests: Sequence[Request]
    all_alive: bool
    seconds_unchanged: float
    """Since the rounds record last changed."""
    seconds_unsaved: float
    """Since the last commit or decision."""
    time: float = 0.0
    seconds_terminating: float = 0.0
    """For how long there has been an `unheeded_sigterm`."""
    step_seconds: float | None = None

    @property
    def max_unsaved_steps(self) -> int | None:
        return schedule.max_unsaved_steps(
            self.attempt.policy, self.checkpoint_state, self.reports, self.step_seconds
        )


@dataclass(frozen=True)
class PendingSaves:
    """All that is pending, as one."""

    reasons: frozenset[Reason]
    interrupts: bool
    stop: Stop | None
    reschedules: bool = False
    """Whether `Decision.max_unsaved_steps` no longer fits the interval or the steps' speed."""

    def __bool__(self) -> bool:
        return bool(self.reasons) or self.reschedules

    @property
    def urgent(self) -> bool:
        return "preemption" in self.reasons or self.stop is not None


def next_rounds(rounds: Rounds, now: RoundInputs) -> Rounds:
    """The same object if there is nothing to do."""
    if rounds.gate in ("dismissed", "unknown"):
        return rounds
    if failed := [
        decision for decision in rounds.decisions if _has_failed(decision, now.checkpoint_state)
    ]:
        return _withdraw(rounds, failed)
    if rounds.interruption:
        return rounds
    demand = _demand(rounds, now)
    if rounds.gate == "closed":
        return _at_gate(rounds, now, demand)
    if rounds.open:
        return _while_open(rounds, now, demand)
    if demand and (demand.urgent or now.all_alive) and _rested(rounds, now, demand):
        return replace(rounds, open=True)
    return rounds


def unheeded_sigterm(
    attempt: Attempt, reports: Sequence[Report], requests: Sequence[Request]
) -> bool:
    """Whether a worker has had a SIGTERM that no handover knows of."""
    heeded = {uid for r in requests if r.token == attempt.token for uid in r.terminating}
    return any(
        report.launcher and report.launcher.terminating and uid not in heeded
        for uid, report in zip(attempt.members, reports, strict=True)
    )


def _has_failed(decision: Decision, checkpoint_state: CheckpointState | None) -> bool:
    """Return whether the save that was decided has been settled with an error."""
    return decision.saves and any(
        (outcome.error and outcome.save.step == decision.step)
        # The ledger keeps only the last outcomes, but no rank passes a committed interruption.
        or (decision.interrupts and outcome.save.step > decision.step)
        for outcome in (checkpoint_state.outcomes if checkpoint_state else ())
    )


def _withdraw(rounds: Rounds, failed: Sequence[Decision]) -> Rounds:
    """Take back the decisions whose saves failed, so that their requests get another round."""
    decisions = tuple(
        replace(decision, saves=False, interrupts=False) if decision in failed else decision
        for decision in rounds.decisions
    )
    was_requested = any(decision.reason != "periodic" for decision in failed)
    return replace(rounds, decisions=decisions, answered=() if was_requested else rounds.answered)


def _at_gate(rounds: Rounds, now: RoundInputs, demand: PendingSaves) -> Rounds:
    if demand.interrupts or "preemption" in demand.reasons:
        return replace(rounds, gate="dismissed")  # no rank has begun, so there is nothing to save
    everyone = all(report.joined == now.attempt.ranks_per_worker for report in now.reports)
    if everyone and now.checkpoint_state and now.checkpoint_state.ready:
        return replace(rounds, gate="open")
    return rounds


def _while_open(rounds: Rounds, now: RoundInputs, demand: PendingSaves) -> Rounds:
    number = rounds.closed + 1
    fences = [r.vote.fence for r in now.reports if r.vote and r.vote.round == number]
    if demand and len(fences) == len(now.reports):
        return _decide(rounds, now, demand, max(fences))
    hopeless = now.seconds_unchanged > ROUND_SECONDS or not (demand.urgent or now.all_alive)
    if hopeless or not demand:
        return replace(rounds, open=False, closed=number, aborts=rounds.aborts + 1)
    return rounds


def _decide(rounds: Rounds, now: RoundInputs, demand: PendingSaves, highest_fence: int) -> Rounds:
    decision = Decision(
        round=rounds.closed + 1,
        step=max(highest_fence, demand.stop.step if demand.stop else 0),
        reason=min(demand.reasons, key=REASONS.index, default="periodic"),
        interrupts=demand.interrupts,
        stop=demand.stop.reason if demand.stop else None,
        max_unsaved_steps=now.max_unsaved_steps,
        saves=bool(demand.reasons),
        supersedes="preemption" in demand.reasons and _has_time_to_save(now),
    )
    # Every rank has passed, and so has heard, what lies before a settled save.
    passed = (
        now.checkpoint_state.last.save.step
        if now.checkpoint_state and now.checkpoint_state.last
        else -1
    )
    ahead = (
        earlier
        for earlier in rounds.decisions
        if earlier.stop is not None
        or (earlier.saves and (earlier.step > passed or not decision.saves))
    )
    return replace(
        rounds,
        open=False,
        closed=decision.round,
        decisions=(*ahead, decision),
        answered=_answered(rounds, now) if decision.saves else rounds.answered,
        aborts=0,
    )


def _has_time_to_save(now: RoundInputs) -> bool:
    """Return whether a save that begins now is likely to end before the notices' deadlines.

    If not, the save that is under way is the only one that can still be committed.
    """
    deadline = min(
        (request.deadline for request in now.requests if request.deadline is not None),
        default=now.time + ASSUMED_GRACE_SECONDS,
    )
    outcomes = now.checkpoint_state.outcomes if now.checkpoint_state else ()
    measured = (outcome.seconds for outcome in reversed(outcomes) if outcome.kept)
    # Without a measured save, a new one takes at least as long as the one under way has so far.
    seconds = next(measured, now.seconds_unsaved)
    return now.time + 2 * (now.step_seconds or 0) + seconds < deadline


def _answered(rounds: Rounds, now: RoundInputs) -> tuple[str, ...]:
    saved = [request.id for request in now.requests if not request.interrupts]
    if any(report.launcher and report.launcher.terminating for report in now.reports):
        saved.append(_sigterm_id(rounds))
    return tuple(saved)


def _sigterm_id(rounds: Rounds) -> str:
    return f"SIGTERM/{rounds.token}"


def _rested(rounds: Rounds, now: RoundInputs, demand: PendingSaves) -> bool:
    """Return whether the pause after aborted rounds, or after failed saves, is over."""
    failures = 0 if demand.stop else _failed_saves(now.checkpoint_state, demand)
    pause = max(
        _backoff(rounds.aborts, MAX_BACKOFF_SECONDS), _backoff(failures, MAX_SAVE_BACKOFF_SECONDS)
    )
    if demand.urgent:
        pause = min(pause, MAX_URGENT_BACKOFF_SECONDS)
    return now.seconds_unchanged >= pause


def _backoff(failures: int, longest: float) -> float:
    return min(2.0 ** min(failures - 1, 10), longest) if failures else 0.0


def _failed_saves(checkpoint_state: CheckpointState | None, demand: PendingSaves) -> int:
    """Count the saves for the demand's first reason that have failed since the last commit."""
    reason = min(demand.reasons - {"periodic"}, key=REASONS.index, default=None)
    outcomes = reversed(checkpoint_state.outcomes if checkpoint_state else ())
    failed = itertools.takewhile(lambda outcome: not outcome.kept, outcomes)
    return sum(bool(outcome.error) and outcome.save.reason == reason for outcome in failed)


def _demand(rounds: Rounds, now: RoundInputs) -> PendingSaves:
    requests = [request for request in now.requests if request.token in ("", rounds.token)]
    saved_for_sigterm = _sigterm_id(rounds) in rounds.answered
    reasons: set[Reason] = set()
    interrupts = False
    for request in requests:
        handover = request.switch_at is not None
        early = request.reason == "hint" and 0 <= now.time - request.since < HINT_PATIENCE_SECONDS
        overdue = request.switch_at is not None and now.time >= request.switch_at
        if request.token and (request.interrupts or overdue):
            reasons.add(request.reason)
            interrupts = True
        elif not (
            early
            or request.id in rounds.answered
            or request.stop
            or (handover and saved_for_sigterm)
        ):
            reasons.add(request.reason)
    if unheeded_sigterm(now.attempt, now.reports, requests):
        patience = OPERATOR_PATIENCE_SECONDS if now.attempt.policy.handover else 0.0
        interrupts |= now.seconds_terminating >= patience
        if interrupts or not saved_for_sigterm:
            reasons.add("preemption")
    stop = None
    if all(decision.stop is None for decision in rounds.decisions):
        stops = [report.stop for report in now.reports if report.stop]
        stops = stops or [Stop(0, request.stop) for request in requests if request.stop]
        stop = min(stops, key=lambda stop: stop.step, default=None)
    if stop:
        reasons.add("stop")
    policy = now.attempt.policy
    if schedule.is_due(policy, rounds, now.checkpoint_state, now.reports, now.seconds_unsaved):
        reasons.add("periodic")
    may_reschedule = rounds.open or now.seconds_unchanged >= RESCHEDULE_SECONDS
    reschedules = may_reschedule and schedule.is_stale(policy, rounds, now.max_unsaved_steps)
    return PendingSaves(frozenset(reasons), interrupts, stop, reschedules)
