"""Which pods stay, which go, which are missing, and which are ready to start their ranks."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.actions import CreatePod, DeletePod
from laststep_operator.plan.objects import Node, Pod
from laststep_operator.plan.pods import gang, placement_state
from laststep_operator.plan.pods.unresponsive import ANSWER_SECONDS, silent_members
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.attempt_lifecycle import Phase
from laststep_store.schema.records import Attempt

MAX_EXCLUDED_NODES = 50
FAILURES_TO_AVOID_A_NODE = 2
# So that a node that refuses every pod at once is not offered them in a tight loop.
REFUSED_POD_SECONDS = 5.0
# A spare that crashes is no failure of the job, so nothing else would slow its replacement down.
CRASHED_SPARE_SECONDS = 300.0
UNSCHEDULED_SECONDS = 20.0


@dataclass
class PodSet:
    chosen: dict[int, Pod] = field(default_factory=dict)
    create: list[CreatePod] = field(default_factory=list)
    delete: list[DeletePod] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    """Workers that are not ready to start their ranks."""
    warm: list[int] = field(default_factory=list)
    """Workers that are ready, and have imported `spec.preload` too."""


def workers(snapshot: JobSnapshot, status: TrainingJobStatus) -> PodSet:
    """Between attempts."""
    wanted = _worker_numbers(snapshot)
    if placement_state.retry_time(snapshot, status):
        return _released(snapshot, wanted, snapshot.pods.values())
    return _roster(snapshot, status, wanted, snapshot.pods.values())


def spares(
    snapshot: JobSnapshot, status: TrainingJobStatus, attempt: Attempt, handover: bool
) -> PodSet:
    """Beside a running attempt: pods for the workers that it lacks, and for those that leave."""
    if snapshot.job.spec.in_kueue:  # It would delete them as excess.
        return PodSet()
    silent = silent_members(snapshot)
    members = set(attempt.members)
    others = [pod for pod in snapshot.pods.values() if pod.uid not in members]
    # A handover that is cut short keeps the replacements that it has.
    replaced = {pod.worker for pod in others if not pod.deleting}
    staying = {
        attempt.worker_at(position)
        for position, pod in enumerate(snapshot.members)
        if not (pod and (handover or pod.worker in replaced) and snapshot.is_leaving(pod))
        and pod not in silent
    }
    wanted = [worker for worker in _worker_numbers(snapshot) if worker not in staying]
    if not wanted and not others:
        return PodSet()
    if placement_state.retry_time(snapshot, status):
        return _released(snapshot, wanted, others)
    return _roster(snapshot, status, wanted, others, CRASHED_SPARE_SECONDS)


def _worker_numbers(snapshot: JobSnapshot) -> list[int]:
    """From 0 up, except that a job which is scaled down while it runs small keeps its members."""
    spec, attempt = snapshot.job.spec, snapshot.attempt
    kept = attempt.workers[: spec.workers] if attempt and attempt.revision == spec.revision else ()
    unused = sorted(set(range(spec.workers)).difference(kept))
    return sorted([*kept, *unused[: spec.workers - len(kept)]])


def _released(snapshot: JobSnapshot, wanted: Sequence[int], pods: Iterable[Pod]) -> PodSet:
    delete = [snapshot.deletion(pod) for pod in pods if not pod.deleting]
    return PodSet(delete=delete, absent=list(wanted))


def _roster(
    snapshot: JobSnapshot,
    status: TrainingJobStatus,
    wanted: Sequence[int],
    pods: Iterable[Pod],
    crashed_seconds: float = REFUSED_POD_SECONDS,
) -> PodSet:
    result, open_places = PodSet(), set(wanted)
    excluded, disliked = _excluded_nodes(snapshot, status), _disliked_nodes(status)
    members = set(snapshot.attempt.members if snapshot.attempt else ())
    group, fallback = (
        gang.current(snapshot, status),
        placement_state.is_falling_back(snapshot, status),
    )
    silent = silent_members(snapshot)
    for pod in sorted(pods, key=lambda pod: (pod.created, pod.name)):
        if pod.deleting:
            continue
        rest = crashed_seconds if snapshot.has_crashed(pod) else REFUSED_POD_SECONDS
        just_refused = (
            pod.termination is not None
            and pod.uid not in members
            and snapshot.now - pod.created < rest
        )
        fit = just_refused or _is_fit(snapshot, status, pod, excluded, disliked)
        if fit and pod in silent:
            continue
        if fit and _is_current(snapshot, pod, group, fallback) and pod.worker in open_places:
            open_places.remove(pod.worker)
            result.chosen[pod.worker] = pod
        else:
            result.delete.append(snapshot.deletion(pod))
    shunned = frozenset([*disliked, *(pod.node for pod in rejected(snapshot) + silent if pod.node)])
    taken = {pod.name for pod in snapshot.all_pods}
    for worker in wanted:
        if worker not in result.chosen:
            name = _pod_name(snapshot, status, worker, taken)
            result.create.append(CreatePod(name, worker, excluded, shunned, fallback, group))
        if worker not in result.chosen or not _is_ready(snapshot, result.chosen[worker]):
            result.absent.append(worker)
        elif not _is_warming(snapshot, result.chosen[worker]):
            result.warm.append(worker)
    result.create = result.create[: gang.room(snapshot, group)]
    return result


def rejected(snapshot: JobSnapshot) -> list[Pod]:
    """Pods that their kubelet refused to run."""
    return [
        pod
        for pod in snapshot.pods.values()
        if pod.termination
        and pod.termination.disrupted
        and pod.termination.exit_code is None
        and not pod.ip
    ]


def _is_fit(
    snapshot: JobSnapshot,
    status: TrainingJobStatus,
    pod: Pod,
    excluded: frozenset[str],
    disliked: dict[str, float],
) -> bool:
    if (
        pod.termination
        or pod.revision != snapshot.job.spec.revision
        or snapshot.is_on_dead_node(pod)
    ):
        return False
    if snapshot.is_leaving(pod):
        return False
    if pod.node is None:
        # A pod's affinity cannot be changed, and the node that it shuns may be the only one left.
        return pod.excluded_nodes <= excluded or snapshot.now - pod.created < UNSCHEDULED_SECONDS
    # One that was put there in spite of the dislike stays: there is nowhere else.
    if pod.created < disliked.get(pod.node, 0):
        return False
    return not _is_stuck(snapshot, status, pod)


def _is_current(snapshot: JobSnapshot, pod: Pod, group: str, falling_back: bool) -> bool:
    """A pod that has a node keeps it, and one that may use the fallback never loses that right."""
    if pod.group and pod.group.name != group:
        return False
    if pod.node or not (pod.fallback or falling_back):
        return True
    fallback = snapshot.job.spec.fallback
    return fallback is not None and pod.fallback == fallback.digest


def _is_stuck(snapshot: JobSnapshot, status: TrainingJobStatus, pod: Pod) -> bool:
    """It has long failed to end the ranks of an attempt that is over."""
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
    """Its old ranks are gone, and it has heard of the last attempt, so its port is fresh."""
    report = snapshot.records.reports.get(pod.uid)
    if not (pod.ip and pod.uid in snapshot.records.alive and report and report.attached):
        return False
    launcher = report.launcher
    if launcher is None or launcher.running or pod.termination:
        return False
    return snapshot.attempt is None or launcher.token == snapshot.attempt.token


def _is_warming(snapshot: JobSnapshot, pod: Pod) -> bool:
    launcher = snapshot.records.reports[pod.uid].launcher
    return launcher is not None and launcher.warming


def _excluded_nodes(snapshot: JobSnapshot, status: TrainingJobStatus) -> frozenset[str]:
    """As few as will do: Karpenter provisions nothing for a pod that excludes a node by name."""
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
    tolerations = snapshot.job.spec.template["spec"].get("tolerations", [])
    tolerated = {toleration.get("key", "") for toleration in tolerations}
    if fallback := snapshot.job.spec.fallback:
        tolerated |= {toleration.key or "" for toleration in fallback.tolerations}
    return "" in tolerated or node.barring_taints <= tolerated


def _disliked_nodes(status: TrainingJobStatus) -> dict[str, float]:
    """Nodes that keep failing the job, and when each last did."""
    # NCCL aborts the ranks that wait for a faulty one, so that signal says nothing of a node.
    ends = (end for end in status.history if end.cause == "RankFailed" and end.signal != "SIGABRT")
    failed = [(end.node, end.time) for end in ends if end.node]
    counts = Counter(node for node, _ in failed)
    return {n: time.timestamp() for n, time in failed if counts[n] >= FAILURES_TO_AVOID_A_NODE}


def _pod_name(
    snapshot: JobSnapshot, status: TrainingJobStatus, worker: int, taken: set[str]
) -> str:
    """The same on every pass until the pod is seen, so that it is created once."""
    for spare in itertools.count():
        seed = f"{snapshot.job.uid}/{status.attempts}/{status.failures}/{worker}/{spare}"
        name = f"{snapshot.stem}-{worker}-{hashlib.sha256(seed.encode()).hexdigest()[:5]}"
        if name not in taken:
            break
    return name
