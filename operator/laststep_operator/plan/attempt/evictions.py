"""Distinguishes a job that exhausts its nodes' disk or memory from one that is merely preempted."""

from laststep_operator.api.status import AttemptEnd, TrainingJobStatus
from laststep_operator.plan import formatting
from laststep_operator.plan.objects import Pod
from laststep_operator.plan.snapshot import JobSnapshot

# A kubelet reports the pressure on its node before it reports the pod that it has evicted.
_PRESSURE_TAINTS = {
    "node.kubernetes.io/disk-pressure": "ephemeral-storage",
    "node.kubernetes.io/memory-pressure": "memory",
    "node.kubernetes.io/pid-pressure": "pids",
}
_REMEDIES = {
    "ephemeral-storage": "Request ephemeral-storage for all that a worker writes to its node, "
    "which includes the checkpoints that it stages for a bucket, or use nodes with larger disks",
    "memory": "Request as much memory as a worker uses",
}


def classify(snapshot: JobSnapshot, status: TrainingJobStatus, end: AttemptEnd) -> AttemptEnd:
    """Turns an attempt's end into a failure if a node-pressure eviction recurs without progress.

    Progress means a checkpoint of a later step. The first eviction is not a failure, because
    another pod on the node may have caused it.
    """
    if end.cause not in ("Preempted", "WorkerLost"):
        return end
    evicted = (
        (pod, what) for pod in snapshot.members if pod and (what := _shortage(snapshot, pod))
    )
    if (first := next(evicted, None)) is None:
        return end
    pod, shortage = first
    end = end.model_copy(update={"shortage": shortage})
    if not any(each.shortage and _saved_step(each) >= _saved_step(end) for each in status.history):
        return end
    message = (
        f"{formatting.place(pod.worker, pod.node)} was evicted because its node ran out of "
        f"{shortage}, and no checkpoint has advanced since the last such eviction. "
        + _REMEDIES.get(shortage, "Use less of it, or nodes that have more")
    )
    return end.model_copy(
        update={"cause": "RankFailed", "message": message, "worker": pod.worker, "node": pod.node}
    )


def _shortage(snapshot: JobSnapshot, pod: Pod) -> str | None:
    """Returns the resource for lack of which the kubelet has ended the pod, if it has."""
    if pod.termination and pod.termination.shortage:
        return pod.termination.shortage
    node = snapshot.nodes.get(pod.node or "")
    if node is None or pod.deleting or any(not notice.hint for notice in node.notices):
        return None
    if not (pod.termination or snapshot.is_leaving(pod) or snapshot.has_expired_lease(pod.uid)):
        return None
    return next(
        (what for key, what in _PRESSURE_TAINTS.items() if key in node.blocking_taints), None
    )


def _saved_step(end: AttemptEnd) -> int:
    """Returns the step of the newest checkpoint at the time of an attempt's end."""
    return end.step - end.steps_lost
