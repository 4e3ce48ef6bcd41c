"""Finds the members that need a replacement, as their nodes may be dead.

Those are the pods that do not answer their peers' probes, and those whose sidecars stay silent when
an attempt ends. A replacement is started for each at once, without waiting for Kubernetes to
confirm the loss. The silent pod is not deleted, and is used again if it answers before its
replacement is ready.
"""

from laststep_operator.plan.objects import Pod
from laststep_operator.plan.pods import spares
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.attempt_lifecycle import Phase

# A live sidecar reports within milliseconds that it has seen an attempt's end.
QUIET_SECONDS = 2.0
# If more members than this, or more than half, are silent, the store is the likelier cause.
MAX_SILENT = 4
# How long an ending attempt waits for a live worker to report that its ranks have stopped.
ANSWER_SECONDS = 60.0


def silent_members(snapshot: JobSnapshot) -> list[Pod]:
    """Returns the members that need a replacement, since they do not respond."""
    silent = {pod.uid: pod for pod in snapshot.unreachable_members}
    if not snapshot.job.spec.gang:
        silent |= {pod.uid: pod for pod in _quiet_at_end(snapshot)}
    elif silent and not _has_spares_for(snapshot, snapshot.unreachable_members):
        return []  # A pod group has no room for a replacement beside the member.
    # A pod whose kubelet has reported an end or a problem, or that is deleted, needs no guess.
    return [pod for pod in silent.values() if not (pod.termination or pod.blocker or pod.deleting)]


def _has_spares_for(snapshot: JobSnapshot, lost: list[Pod]) -> bool:
    """Returns whether each of the `lost` members could be replaced by a spare that is ready."""
    nodes = {pod.node for pod in lost}
    idle = (pod for pod in snapshot.pods.values() if pod.is_spare and pod.node not in nodes)
    usable = (p for p in idle if snapshot.is_staying(p) and p.uid not in snapshot.unreachable)
    return sum(spares.is_ready(snapshot, pod) for pod in usable) >= len(lost)


def _quiet_at_end(snapshot: JobSnapshot) -> list[Pod]:
    """Returns the members of an ending or ended attempt whose sidecars do not respond."""
    attempt = snapshot.attempt
    if attempt is None or attempt.ending_since is None:
        return []
    overdue = snapshot.attempt_phase is Phase.ENDING and not seconds_to_answer(snapshot)
    quiet = [
        pod
        for pod, report in zip(snapshot.members, snapshot.reports, strict=True)
        if pod and (snapshot.has_expired_lease(pod.uid) or (overdue and not report.ending))
    ]
    return [] if len(quiet) > min(MAX_SILENT, len(attempt.members) / 2) else quiet


def seconds_to_answer(snapshot: JobSnapshot) -> float | None:
    """Returns the seconds that sidecars have left to acknowledge that their attempt is ending.

    A pod that misses this limit gets a replacement. The result is None if the attempt is not
    ending, or the time is up.
    """
    attempt = snapshot.attempt
    if (
        attempt is None
        or snapshot.attempt_phase is not Phase.ENDING
        or attempt.ending_since is None
    ):
        return None
    return max(attempt.ending_since + QUIET_SECONDS - snapshot.now, 0) or None
