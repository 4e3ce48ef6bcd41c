"""The coordinator's side of the round protocol, as one pure function.

A round picks the sync step for whatever the ranks cannot know alone. It opens for all that is
pending, collects each worker's highest fence, and decides the highest of those: no rank can be
past that step. Opening, deciding and aborting are all a compare-and-swap on one record, so
everyone sees one outcome. `laststep.rank` is the other side.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from laststep.protocol import REASONS, Decision, Reason, Stop
from laststep_store.records import Attempt, Ledger, Report, Request, Rounds

ROUND_SECONDS = 10.0
MAX_URGENT_BACKOFF_SECONDS = 4.0
MAX_BACKOFF_SECONDS = 120.0
# A timed save waits for the one under way, but not for ever: some only end at the next save.
SAVE_PATIENCE_SECONDS = 60.0
# For the operator to make a handover of a SIGTERM. The job has saved meanwhile.
OPERATOR_PATIENCE_SECONDS = 3.0
# A drain's evictions follow its cordon at once, and one save serves for both.
HINT_PATIENCE_SECONDS = 1.0


@dataclass(frozen=True)
class Situation:
    attempt: Attempt
    ledger: Ledger | None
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


@dataclass(frozen=True)
class Demand:
    """All that is pending, as one."""

    reasons: frozenset[Reason]
    interrupts: bool
    stop: Stop | None

    @property
    def urgent(self) -> bool:
        return "preemption" in self.reasons or self.stop is not None


def next_rounds(rounds: Rounds, now: Situation) -> Rounds:
    """The same object if there is nothing to do."""
    if rounds.gate in ("dismissed", "unknown") or rounds.interruption:
        return rounds
    demand = _demand(rounds, now)
    if rounds.gate == "closed":
        return _at_gate(rounds, now, demand)
    if rounds.open:
        return _while_open(rounds, now, demand)
    if demand.reasons and (demand.urgent or now.all_alive) and _rested(rounds, now, demand):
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


def _at_gate(rounds: Rounds, now: Situation, demand: Demand) -> Rounds:
    if demand.interrupts or "preemption" in demand.reasons:
        return replace(rounds, gate="dismissed")  # no rank has begun, so there is nothing to save
    everyone = all(report.joined == now.attempt.ranks_per_worker for report in now.reports)
    if everyone and now.ledger and now.ledger.ready:
        return replace(rounds, gate="open")
    return rounds


def _while_open(rounds: Rounds, now: Situation, demand: Demand) -> Rounds:
    number = rounds.closed + 1
    fences = [r.vote.fence for r in now.reports if r.vote and r.vote.round == number]
    if demand.reasons and len(fences) == len(now.reports):
        return _decide(rounds, now, demand, max(fences))
    hopeless = now.seconds_unchanged > ROUND_SECONDS or not (demand.urgent or now.all_alive)
    if hopeless or not demand.reasons:
        return replace(rounds, open=False, closed=number, aborts=rounds.aborts + 1)
    return rounds


def _decide(rounds: Rounds, now: Situation, demand: Demand, highest_fence: int) -> Rounds:
    decision = Decision(
        round=rounds.closed + 1,
        step=max(highest_fence, demand.stop.step if demand.stop else 0),
        reason=min(demand.reasons, key=REASONS.index),
        interrupts=demand.interrupts,
        stop=demand.stop.reason if demand.stop else None,
    )
    # Every rank has passed, and so has heard, what lies before a settled save.
    passed = now.ledger.last.save.step if now.ledger and now.ledger.last else -1
    ahead = (d for d in rounds.decisions if d.step > passed or d.stop is not None)
    return replace(
        rounds,
        open=False,
        closed=decision.round,
        decisions=(*ahead, decision),
        answered=_answered(rounds, now),
        aborts=0,
    )


def _answered(rounds: Rounds, now: Situation) -> tuple[str, ...]:
    saved = [request.id for request in now.requests if not request.interrupts]
    if any(report.launcher and report.launcher.terminating for report in now.reports):
        saved.append(_sigterm_id(rounds))
    return tuple(saved)


def _sigterm_id(rounds: Rounds) -> str:
    return f"SIGTERM/{rounds.token}"


def _rested(rounds: Rounds, now: Situation, demand: Demand) -> bool:
    if rounds.aborts == 0:
        return True
    longest = MAX_URGENT_BACKOFF_SECONDS if demand.urgent else MAX_BACKOFF_SECONDS
    return now.seconds_unchanged >= min(2.0 ** min(rounds.aborts - 1, 10), longest)


def _demand(rounds: Rounds, now: Situation) -> Demand:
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
    if _timed_save_is_due(rounds, now):
        reasons.add("periodic")
    return Demand(frozenset(reasons), interrupts, stop)


def _timed_save_is_due(rounds: Rounds, now: Situation) -> bool:
    interval = now.attempt.policy.every_seconds
    if interval is None or now.ledger is None or now.seconds_unsaved < interval:
        return False
    slowest = min(report.step or 0 for report in now.reports)
    settled = now.ledger.last.save.step if now.ledger.last else -1
    if any(decision.step > max(slowest, settled) for decision in rounds.decisions):
        return False
    under_way = any(report.saves_begun > now.ledger.settled for report in now.reports) or any(
        decision.step > settled for decision in rounds.decisions
    )
    return not under_way or now.seconds_unsaved >= SAVE_PATIENCE_SECONDS
