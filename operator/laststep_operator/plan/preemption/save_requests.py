"""Turns notices, hints, commands and changes of the spec into requests for the coordinator."""

import hashlib
from collections.abc import Container, Iterator
from dataclasses import replace

from laststep_operator.api.commands import RESTART, SAVE, STOP
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan import commands, formatting
from laststep_operator.plan.attempt.outcome import RESTART_CAUSE
from laststep_operator.plan.objects import Notice
from laststep_operator.plan.pods import elastic
from laststep_operator.plan.pods.pod_set import Roster
from laststep_operator.plan.preemption import fire_drill, handover
from laststep_operator.plan.snapshot import Scene
from laststep_protocol.messages import REASONS, Reason
from laststep_store.schema import keys
from laststep_store.schema.record_cache import Transaction
from laststep_store.schema.records import Attempt, Request

NOTICE, FURTHER_NOTICE, HINT, SPEC, DRILL = "notice", "further-notice", "hint", "spec", "drill"


def wanted(
    scene: Scene, status: TrainingJobStatus, attempt: Attempt, spares: Roster
) -> dict[str, Request | None]:
    """What each slot should hold."""
    change, notice = _spec_change(scene, status, attempt), _notice(scene, attempt)
    if notice and handover.is_possible(scene) and not change:
        notice = handover.timed(scene, notice, spares)
    requests = {
        NOTICE: notice,
        FURTHER_NOTICE: notice and _further_notice(scene, notice),
        HINT: _hint(scene),
        SPEC: change,
        SAVE: commands.save_request(scene, status),
        DRILL: fire_drill.save_request(scene, status),
        STOP: commands.stop_request(scene, status, attempt),
    }
    if is_irrevocable(scene, attempt):
        # It is the reason for what follows.
        for slot in (NOTICE, SPEC):
            request = requests[slot] or _standing(scene, attempt, slot)
            requests[slot] = request and _interrupting(request)
    return requests


def is_irrevocable(scene: Scene, attempt: Attempt) -> bool:
    """Return whether it is too late to withdraw a request, unless the save for it fails."""
    rounds = scene.records.rounds
    too_late = rounds is not None and (rounds.interruption or rounds.gate == "dismissed")
    carried_out = any(pod is None or pod.termination for pod in scene.members)
    return bool(too_late or carried_out or attempt.stage != "running")


def relays(scene: Scene, requests: dict[str, Request | None]) -> list[Transaction]:
    transaction = scene.records.transaction().unchanged(keys.ATTEMPT)
    for slot, request in requests.items():
        name = keys.REQUESTS + slot
        if request is None and name in scene.records.raw:
            transaction.delete(name)
        elif request is not None and request != scene.records.requests.get(slot):
            transaction.swap(name, request)
    return [transaction] if transaction.writes else []


def interruption(requests: dict[str, Request | None]) -> Request | None:
    pending = (request for request in requests.values() if request and request.interrupts)
    return min(pending, key=lambda request: REASONS.index(request.reason), default=None)


def _interrupting(request: Request) -> Request:
    return replace(request, interrupts=True, switch_at=None, terminating=())


def _standing(scene: Scene, attempt: Attempt, slot: str) -> Request | None:
    request = scene.records.requests.get(slot)
    return request if request and request.token == attempt.token else None


def _signs(scene: Scene) -> Iterator[tuple[int, str, Notice]]:
    for position, pod in enumerate(scene.members):
        if pod and not pod.termination:
            for notice in scene.notices(pod):
                yield (
                    position,
                    f"{notice.source} for {formatting.place(pod.worker, pod.node)}",
                    notice,
                )


def _notice(scene: Scene, attempt: Attempt) -> Request | None:
    signs = [sign for sign in _signs(scene) if not sign[2].hint]
    if not signs:
        return None
    request = _standing(scene, attempt, NOTICE) or Request(
        scene.fresh_token, "preemption", attempt.token, since=scene.now
    )
    seen = scene.now
    if _is_withdrawn(scene, request, {position for position, _, _ in signs}):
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


def _is_withdrawn(scene: Scene, request: Request, noticed: Container[int]) -> bool:
    """The worker whose deadline a handover goes by is staying after all."""
    if request.interrupts or request.worker is None or request.worker in noticed:
        return False
    pod = scene.members[request.worker]
    return pod is not None and not pod.termination


def _further_notice(scene: Scene, notice: Request) -> Request | None:
    """Return the request by which a handover saves at once for each worker that joins it."""
    leaving = [pod.uid for pod in scene.members if pod and scene.is_leaving(pod)]
    if notice.interrupts or len(leaving) < 2:
        return None
    digest = hashlib.sha256(" ".join([notice.id, *leaving]).encode()).hexdigest()
    return Request(digest[:32], "preemption", notice.token)


def _hint(scene: Scene) -> Request | None:
    """It outlives attempts, so that a hint that stays is worth one save in all."""
    causes = tuple(cause for _, cause, notice in _signs(scene) if notice.hint)
    if not causes or scene.path is None:
        return None
    standing = scene.records.requests.get(HINT)
    if standing and set(causes) <= set(standing.causes):
        return replace(standing, causes=causes)
    return Request(scene.fresh_token, "hint", causes=causes, since=scene.now)


def _spec_change(scene: Scene, status: TrainingJobStatus, attempt: Attempt) -> Request | None:
    spec = scene.job.spec
    reason: Reason
    if spec.suspend:
        reason, cause = "suspend", "the job is being suspended"
    elif scene.past_deadline:
        reason, cause = "stop", "activeDeadlineSeconds has passed"
    elif spec.ranks != attempt.ranks_per_worker:
        reason, cause = "resize", "the number of ranks has changed"
    elif spec.revision != attempt.revision:
        reason, cause = "manual", "the spec has changed"
    elif elastic.must_shrink(scene, attempt):
        reason, cause = "resize", "the job has been scaled down"
    elif status.next_resize_time and scene.now >= status.next_resize_time.timestamp():
        reason, cause = "resize", "more workers are ready"
    elif commands.pending(scene, status, RESTART):
        reason, cause = "manual", RESTART_CAUSE
    elif (rollback := scene.pending_rollback) and scene.has_checkpoint_of(rollback.step):
        reason, cause = "manual", f"the job is being rolled back to step {rollback.step}"
    else:
        return None
    standing = _standing(scene, attempt, SPEC)
    if standing and (standing.reason, standing.causes) == (reason, (cause,)):
        return standing
    return Request(scene.fresh_token, reason, attempt.token, True, (cause,), scene.now)
