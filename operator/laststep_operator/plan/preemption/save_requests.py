"""Turns notices, hints, commands and changes of the spec into requests for the coordinator."""

import hashlib
from collections.abc import Container, Iterator
from dataclasses import replace

from laststep_common.protocol.messages import REASONS, Reason
from laststep_operator.api.commands import RESTART, SAVE, STOP
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan import commands, formatting
from laststep_operator.plan.attempt.outcome import RESTART_CAUSE
from laststep_operator.plan.objects import Notice
from laststep_operator.plan.pods import elastic
from laststep_operator.plan.pods.pod_set import PodSet
from laststep_operator.plan.preemption import fire_drill, handover
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema import keys
from laststep_store.schema.record_cache import Transaction
from laststep_store.schema.records import Attempt, Request

NOTICE, FURTHER_NOTICE, HINT, SPEC, DRILL = "notice", "further-notice", "hint", "spec", "drill"


def wanted(
    snapshot: JobSnapshot, status: TrainingJobStatus, attempt: Attempt, spares: PodSet
) -> dict[str, Request | None]:
    """What each slot should hold."""
    change, notice = _spec_change(snapshot, status, attempt), _notice(snapshot, attempt)
    if notice and handover.is_possible(snapshot) and not change:
        notice = handover.timed(snapshot, notice, spares)
    requests = {
        NOTICE: notice,
        FURTHER_NOTICE: notice and _further_notice(snapshot, notice),
        HINT: _hint(snapshot),
        SPEC: change,
        SAVE: commands.save_request(snapshot, status),
        DRILL: fire_drill.save_request(snapshot, status),
        STOP: commands.stop_request(snapshot, status, attempt),
    }
    if is_irrevocable(snapshot, attempt):
        # It is the reason for what follows.
        for slot in (NOTICE, SPEC):
            request = requests[slot] or _standing(snapshot, attempt, slot)
            requests[slot] = request and _interrupting(request)
    return requests


def is_irrevocable(snapshot: JobSnapshot, attempt: Attempt) -> bool:
    """Return whether it is too late to withdraw a request, unless the save for it fails."""
    rounds = snapshot.records.rounds
    too_late = rounds is not None and (rounds.interruption or rounds.gate == "dismissed")
    carried_out = any(pod is None or pod.termination for pod in snapshot.members)
    return bool(too_late or carried_out or attempt.stage != "running")


def relays(snapshot: JobSnapshot, requests: dict[str, Request | None]) -> list[Transaction]:
    transaction = snapshot.records.transaction().unchanged(keys.ATTEMPT)
    for slot, request in requests.items():
        name = keys.REQUESTS + slot
        if request is None and name in snapshot.records.raw:
            transaction.delete(name)
        elif request is not None and request != snapshot.records.requests.get(slot):
            transaction.swap(name, request)
    return [transaction] if transaction.writes else []


def interruption(requests: dict[str, Request | None]) -> Request | None:
    pending = (request for request in requests.values() if request and request.interrupts)
    return min(pending, key=lambda request: REASONS.index(request.reason), default=None)


def _interrupting(request: Request) -> Request:
    return replace(request, interrupts=True, switch_at=None, terminating=())


def _standing(snapshot: JobSnapshot, attempt: Attempt, slot: str) -> Request | None:
    request = snapshot.records.requests.get(slot)
    return request if request and request.token == attempt.token else None


def _signs(snapshot: JobSnapshot) -> Iterator[tuple[int, str, Notice]]:
    for position, pod in enumerate(snapshot.members):
        if pod and not pod.termination:
            for notice in snapshot.notices(pod):
                yield (
                    position,
                    f"{notice.source} for {formatting.place(pod.worker, pod.node)}",
                    notice,
                )


def _notice(snapshot: JobSnapshot, attempt: Attempt) -> Request | None:
    signs = [sign for sign in _signs(snapshot) if not sign[2].hint]
    if not signs:
        return None
    request = _standing(snapshot, attempt, NOTICE) or Request(
        snapshot.fresh_token, "preemption", attempt.token, since=snapshot.now
    )
    seen = snapshot.now
    if _is_withdrawn(snapshot, request, {position for position, _, _ in signs}):
        # When the other signs came is not kept, so take the earliest that it can have been.
        request, seen = replace(request, deadline=None, causes=()), request.since
    causes = dict.fromkeys(request.causes)
    for worker, cause, notice in signs:
        # A sign without a deadline is timed from when it was first seen.
        if cause not in causes or notice.deadline is not None:
            causes[cause] = None
            deadline = notice.deadline or seen + notice.lead_seconds
            if request.deadline is None or deadline < request.deadline:
                request = replace(request, deadline=deadline, worker=worker)
    return _interrupting(replace(request, causes=tuple(causes)))


def _is_withdrawn(snapshot: JobSnapshot, request: Request, noticed: Container[int]) -> bool:
    """The worker whose deadline a handover goes by is staying after all."""
    if request.interrupts or request.worker is None or request.worker in noticed:
        return False
    pod = snapshot.members[request.worker]
    return pod is not None and not pod.termination


def _further_notice(snapshot: JobSnapshot, notice: Request) -> Request | None:
    """Return the request by which a handover saves at once for each worker that joins it."""
    leaving = [pod.uid for pod in snapshot.members if pod and snapshot.is_leaving(pod)]
    if notice.interrupts or len(leaving) < 2:
        return None
    digest = hashlib.sha256(" ".join([notice.id, *leaving]).encode()).hexdigest()
    return Request(digest[:32], "preemption", notice.token)


def _hint(snapshot: JobSnapshot) -> Request | None:
    """It outlives attempts, so that a hint that stays is worth one save in all."""
    causes = tuple(cause for _, cause, notice in _signs(snapshot) if notice.hint)
    if not causes or snapshot.path is None:
        return None
    standing = snapshot.records.requests.get(HINT)
    if standing and set(causes) <= set(standing.causes):
        return replace(standing, causes=causes)
    return Request(snapshot.fresh_token, "hint", causes=causes, since=snapshot.now)


def _spec_change(
    snapshot: JobSnapshot, status: TrainingJobStatus, attempt: Attempt
) -> Request | None:
    spec = snapshot.job.spec
    reason: Reason
    if spec.suspend:
        reason, cause = "suspend", "the job is being suspended"
    elif snapshot.past_deadline:
        reason, cause = "stop", "activeDeadlineSeconds has passed"
    elif spec.ranks != attempt.ranks_per_worker:
        reason, cause = "resize", "the number of ranks has changed"
    elif spec.revision != attempt.revision:
        reason, cause = "manual", "the spec has changed"
    elif elastic.must_shrink(snapshot, attempt):
        reason, cause = "resize", "the job has been scaled down"
    elif status.next_resize_time and snapshot.now >= status.next_resize_time.timestamp():
        reason, cause = "resize", "more workers are ready"
    elif commands.pending(snapshot, status, RESTART):
        reason, cause = "manual", RESTART_CAUSE
    elif (rollback := snapshot.pending_rollback) and snapshot.has_checkpoint_of(rollback.step):
        reason, cause = "manual", f"the job is being rolled back to step {rollback.step}"
    else:
        return None
    standing = _standing(snapshot, attempt, SPEC)
    if standing and (standing.reason, standing.causes) == (reason, (cause,)):
        return standing
    return Request(snapshot.fresh_token, reason, attempt.token, True, (cause,), snapshot.now)
