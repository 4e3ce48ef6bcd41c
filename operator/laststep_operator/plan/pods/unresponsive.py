"""Members that have probably gone with their node, in the seconds before that is certain.

A replacement is started for each at once. The silent pod stays too, and keeps its place if it
answers before the replacement is ready.
"""

from laststep_operator.plan.objects import Pod
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.attempt_lifecycle import Phase

# A live sidecar says within milliseconds that it has heard of an attempt's end.
QUIET_SECONDS = 2.0
# More than this, or than half, is more likely trouble with the store.
MAX_SILENT = 4
# How long an ending attempt waits for a live worker to report that its ranks have stopped.
ANSWER_SECONDS = 60.0


def silent_members(snapshot: JobSnapshot) -> list[Pod]:
    attempt = snapshot.attempt
    if attempt is None or attempt.ending_since is None or snapshot.job.spec.gang:
        return []
    overdue = snapshot.attempt_phase is Phase.ENDING and not seconds_to_answer(snapshot)
    quiet = [
        pod
        for pod, report in zip(snapshot.members, snapshot.reports, strict=True)
        if pod and (snapshot.has_lapsed(pod.uid) or (overdue and not report.ending))
    ]
    if len(quiet) > min(MAX_SILENT, len(attempt.members) / 2):
        return []
    # Its kubelet has something to say of any other.
    return [pod for pod in quiet if not (pod.termination or pod.blocker or pod.deleting)]


def seconds_to_answer(snapshot: JobSnapshot) -> float | None:
    """How much longer the members have before they count as silent."""
    attempt = snapshot.attempt
    if (
        attempt is None
        or snapshot.attempt_phase is not Phase.ENDING
        or attempt.ending_since is None
    ):
        return None
    return max(attempt.ending_since + QUIET_SECONDS - snapshot.now, 0) or None
