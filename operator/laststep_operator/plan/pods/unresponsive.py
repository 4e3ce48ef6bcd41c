"""Members that have probably gone with their node, in the seconds before that is certain.

A replacement is started for each at once. The silent pod stays too, and keeps its place if it
answers before the replacement is ready.
"""

from laststep_operator.plan.objects import Pod
from laststep_operator.plan.snapshot import Scene

# A live sidecar says within milliseconds that it has heard of an attempt's end.
QUIET_SECONDS = 2.0
# More than this, or than half, is more likely trouble with the store.
MAX_SILENT = 4


def silent_members(scene: Scene) -> list[Pod]:
    attempt = scene.attempt
    if attempt is None or attempt.ending_since is None or scene.job.spec.gang:
        return []
    overdue = attempt.stage == "ending" and not seconds_to_answer(scene)
    quiet = [
        pod
        for pod, report in zip(scene.members, scene.reports, strict=True)
        if pod and (scene.has_lapsed(pod.uid) or (overdue and not report.ending))
    ]
    if len(quiet) > min(MAX_SILENT, len(attempt.members) / 2):
        return []
    # Its kubelet has something to say of any other.
    return [pod for pod in quiet if not (pod.termination or pod.blocker or pod.deleting)]


def seconds_to_answer(scene: Scene) -> float | None:
    """How much longer the members have before they count as silent."""
    attempt = scene.attempt
    if attempt is None or attempt.stage != "ending" or attempt.ending_since is None:
        return None
    return max(attempt.ending_since + QUIET_SECONDS - scene.now, 0) or None
