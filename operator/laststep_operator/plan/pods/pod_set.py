"""Decides which of a job's pods stay, which are deleted or created, and which are ready."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.actions import CreatePod, DeletePod
from laststep_operator.plan.objects import Node, Pod
from laststep_operator.plan.pods import gang, placement_state
from laststep_operator.plan.pods.bad_nodes import failing_nodes
from laststep_operator.plan.pods.unresponsive import ANSWER_SECONDS, silent_members
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.attempt_lifecycle import Phase
from laststep_store.schema.records import Attempt

MAX_EXCLUDED_NODES = 50
# How long a rejected pod keeps its place, so that replacements are not made in a tight loop.
REFUSED_POD_SECONDS = 5.0
# A spare that crashes is no failure of the job, so nothing else would slow its replacement down.
CRASHED_SPARE_SECONDS = 300.0
UNSCHEDULED_SECONDS = 20.0


@dataclass
class PodSet:
    """The pods to keep, create and delete so that each wanted worker has one usable pod."""

    chosen: dict[int, Pod] = field(default_factory=dict)
    """The existing pod that is kept for each worker number."""
    create: list[CreatePod] = field(default_factory=list)
    delete: list[DeletePod] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    """The workers that have no pod yet, or whose pod is not ready to start its ranks."""
    warm: list[int] = field(default_factory=list)
    """The workers whose pod is ready, and has imported the modules of `spec.preload` too."""


def workers(snapshot: JobSnapshot, status: TrainingJobStatus) -> PodSet:
    """Returns the pods for the job's next attempt. It is used while no attempt runs."""
    wanted = _worker_numbers(snapshot)
    if placement_state.retry_time(snapshot, status):
        return _without_pods(snapshot, wanted, snapshot.pods.values())
    return _assign_pods(snapshot, status, wanted, snapshot.pods.values())


def spares(
    snapshot: JobSnapshot, status: TrainingJobStatus, attempt: Attempt, handover: bool
) -> PodSet:
    """Returns the spare pods of a running attempt, for workers that are missing or have a notice.

    `handover` says whether a member with a notice gets its replacement while it still trains.
    """
    if snapshot.job.spec.in_kueue:  # Kueue would delete spares as excess.
        return PodSet()
    silent = silent_members(snapshot)
    members = set(attempt.members)
    others = [pod for pod in snapshot.pods.values() if pod.uid not in members]
    # A handover that is cut short keeps the replacements that it has.
    replaced = {pod.worker for pod in others if not pod.deleting}
    staying = {
        attempt.worker_at(node_rank)
        for node_rank, pod in enumerate(snapshot.members)
        if not (pod and (handover or pod.worker in replaced) and snapshot.is_leaving(pod))
        and pod not in silent
    }
    wanted = [worker for worker in _worker_numbers(snapshot) if worker not in staying]
    if not wanted and not others:
        return PodSet()
    if placement_state.retry_time(snapshot, status):
        return _without_pods(snapshot, wanted, others)
    return _assign_pods(snapshot, status, wanted, others, CRASHED_SPARE_SECONDS)


def _worker_numbers(snapshot: JobSnapshot) -> list[int]:
    """Returns the worker number of each pod that the job should have.

    These are 0 to `spec.workers` - 1, with one exception. An elastic job that runs on workers 0, 2
    and 5, say, and is scaled down to three keeps those numbers, so that it keeps its pods.
    """
    spec, attempt = snapshot.job.spec, snapshot.attempt
    kept = attempt.workers[: spec.workers] if attempt and attempt.revision == spec.revision else ()
    unused = sorted(set(range(spec.workers)).difference(kept))
    return sorted([*kept, *unused[: spec.workers - len(kept)]])


def _without_pods(snapshot: JobSnapshot, wanted: Sequence[int], pods: Iterable[Pod]) -> PodSet:
    """Returns the `PodSet` that deletes all of `pods`, and leaves the `wanted` workers without any.

    It is used in the pause after `placementTimeout`, when a job frees its nodes for other jobs.
    """
    delete = [snapshot.deletion(pod) for pod in pods if not pod.deleting]
    return PodSet(delete=delete, absent=list(wanted))


def _assign_pods(
    snapshot: JobSnapshot,
    status: TrainingJobStatus,
    wanted: Sequence[int],
    pods: Iterable[Pod],
    crashed_seconds: float = REFUSED_POD_SECONDS,
) -> PodSet:
    """Keeps one usable pod for each wanted worker, deletes the rest, and creates what is missing.

    The oldest usable pod of a worker wins. Two sorts of unusable pod are not deleted yet:

    - A pod that ended just after it was created keeps its place for a while (`crashed_seconds` if
      it crashed), so that replacements are not made in a tight loop.
    - A member whose sidecar does not respond gets a replacement, but may still answer.

    New pods must not use nodes that are dead or have a notice. They avoid, if they can, the nodes
    on which ranks keep failing, a pod was rejected, or a member does not respond.
    """
    result, open_places = PodSet(), set(wanted)
    excluded, failing = _excluded_nodes(snapshot, status), failing_nodes(status)
    members = set(snapshot.attempt.members if snapshot.attempt else ())
    group, fallback = (
        gang.current(snapshot, status),
        placement_state.is_falling_back(snapshot, status),
    )
    silent = silent_members(snapshot)
    for pod in sorted(pods, key=lambda pod: (pod.created, pod.name)):
        if pod.deleting:
            continue
        keep_seconds = crashed_seconds if snapshot.has_crashed(pod) else REFUSED_POD_SECONDS
        just_refused = (
            pod.termination is not None
            and pod.uid not in members
            and snapshot.now - pod.created < keep_seconds
        )
        usable = just_refused or _is_usable(snapshot, status, pod, excluded, failing)
        if usable and pod in silent:
            continue
        if usable and _is_current(snapshot, pod, group, fallback) and pod.worker in open_places:
            open_places.remove(pod.worker)
            result.chosen[pod.worker] = pod
        else:
            result.delete.append(snapshot.deletion(pod))
    avoided = frozenset([*failing, *(pod.node for pod in rejected(snapshot) + silent if pod.node)])
    taken = {pod.name for pod in snapshot.all_pods}
    for worker in wanted:
        if worker not in result.chosen:
            name = _pod_name(snapshot, status, worker, taken)
            result.create.append(CreatePod(name, worker, excluded, avoided, fallback, group))
        if worker not in result.chosen or not _is_ready(snapshot, result.chosen[worker]):
            result.absent.append(worker)
        elif not _is_warming(snapshot, result.chosen[worker]):
            result.warm.append(worker)
    result.create = result.create[: gang.open_places(snapshot, group)]
    return result


def rejected(snapshot: JobSnapshot) -> list[Pod]:
    """Returns the job's pods that a kubelet has refused to run."""
    return [
        pod
        for pod in snapshot.pods.values()
        if pod.termination
        and pod.termination.disrupted
        and pod.termination.exit_code is None
        and not pod.ip
    ]


def _is_usable(
    snapshot: JobSnapshot,
    status: TrainingJobStatus,
    pod: Pod,
    excluded: frozenset[str],
    failing: dict[str, float],
) -> bool:
    """Returns whether a pod could take part in the next attempt, now or once it has started."""
    if (
        pod.termination
        or pod.revision != snapshot.job.spec.revision
        or snapshot.is_on_dead_node(pod)
    ):
        return False
    if snapshot.is_leaving(pod):
        return False
    if pod.node is None:
        # A pod's affinity cannot be changed, and a node that it excludes may be the only one left.
        return pod.excluded_nodes <= excluded or snapshot.now - pod.created < UNSCHEDULED_SECONDS
    # A pod that was put on a failing node after the failures stays: there was nowhere else.
    if pod.created < failing.get(pod.node, 0):
        return False
    return not _is_stuck(snapshot, status, pod)


def _is_current(snapshot: JobSnapshot, pod: Pod, group: str, falling_back: bool) -> bool:
    """Returns whether a pod has the pod group and the `spec.fallback` that a new pod would get.

    The fallback does not matter for a pod that is already scheduled, and a pod that may use the
    fallback's nodes keeps that right.
    """
    if pod.group and pod.group.name != group:
        return False
    if pod.node or not (pod.fallback or falling_back):
        return True
    fallback = snapshot.job.spec.fallback
    return fallback is not None and pod.fallback == fallback.digest


def _is_stuck(snapshot: JobSnapshot, status: TrainingJobStatus, pod: Pod) -> bool:
    """Returns whether a pod's ranks have still not stopped, long after their attempt ended."""
    attempt, report = snapshot.attempt, snapshot.records.reports.get(pod.uid)
    if attempt is None or report is None or report.launcher is None:
        return False
    if pod.uid in attempt.members:
        since = attempt.ending_since if snapshot.attempt_phase is Phase.ENDED else None
        behind = report.launcher.running or report.launcher.token != attempt.token
    else:  # The job has gone on smaller, without it.
        since = status.history[-1].time.timestamp() if status.history else None
        behind = report.launcher.running
    return behind and since is not None and snapshot.now - since > 2 * ANSWER_SECONDS


def _is_ready(snapshot: JobSnapshot, pod: Pod) -> bool:
    """Returns whether a pod is up and has no ranks running, so that it can join a new attempt.

    Its launcher must also have seen the job's latest attempt, because only then has it picked a new
    rendezvous port (`MASTER_PORT`) for the next one.
    """
    report = snapshot.records.reports.get(pod.uid)
    if not (pod.ip and pod.uid in snapshot.records.alive and report and report.attached):
        return False
    launcher = report.launcher
    if launcher is None or launcher.running or pod.termination:
        return False
    return snapshot.attempt is None or launcher.token == snapshot.attempt.token


def _is_warming(snapshot: JobSnapshot, pod: Pod) -> bool:
    """Returns whether the pod's launcher is still importing the modules of `spec.preload`."""
    launcher = snapshot.records.reports[pod.uid].launcher
    return launcher is not None and launcher.warming


def _excluded_nodes(snapshot: JobSnapshot, status: TrainingJobStatus) -> frozenset[str]:
    """Returns the nodes that new pods must rule out by name, as they are dead or have a notice.

    The set is kept small, because Karpenter provisions nothing for a pod that excludes a node by
    name.
    """
    pods = snapshot.pods.values()
    met = {pod.node for pod in pods} | {end.node for end in status.history}
    met |= {name for pod in pods for name in pod.excluded_nodes}
    # The scheduler takes a dead node for a good one for almost a minute.
    dead = {pod.node for pod in pods if snapshot.is_on_dead_node(pod)}
    names = [
        node.name
        for node in snapshot.nodes.values()
        if node.name in met
        and (node.name in dead or any(not notice.hint for notice in node.notices))
        and _would_be_scheduled_on(snapshot, node)
    ]
    return frozenset(sorted(names)[:MAX_EXCLUDED_NODES])


def _would_be_scheduled_on(snapshot: JobSnapshot, node: Node) -> bool:
    """Returns whether the job's pods tolerate all the taints that keep pods off the node."""
    tolerations = snapshot.job.spec.template["spec"].get("tolerations", [])
    tolerated = {toleration.get("key", "") for toleration in tolerations}
    if fallback := snapshot.job.spec.fallback:
        tolerated |= {toleration.key or "" for toleration in fallback.tolerations}
    return "" in tolerated or node.blocking_taints <= tolerated


def _pod_name(
    snapshot: JobSnapshot, status: TrainingJobStatus, worker: int, taken: set[str]
) -> str:
    """Returns an unused pod name, which is deterministic so that a retry makes no second pod."""
    for serial in itertools.count():
        seed = f"{snapshot.job.uid}/{status.attempts}/{status.failures}/{worker}/{serial}"
        name = f"{snapshot.stem}-{worker}-{hashlib.sha256(seed.encode()).hexdigest()[:5]}"
        if name not in taken:
            break
    return name
