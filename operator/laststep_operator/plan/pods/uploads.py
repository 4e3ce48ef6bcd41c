"""Finds the pods that must stay, because they upload saves which are not durable yet.

The condition `WaitingForUpload` is the memory of that wait, and `upload_hold` keeps it up to date.
"""

from laststep_operator.api.commands import FORCE
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan import commands
from laststep_operator.plan.objects import Pod
from laststep_operator.plan.pods.unresponsive import ANSWER_SECONDS
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.attempt_lifecycle import Phase

CONDITION = "WaitingForUpload"
UPLOADING, STORAGE_ERROR, DONE, GIVEN_UP = "Uploading", "StorageError", "Done", "GivenUp"
GIVE_UP_SECONDS = 1800.0
"""How long the storage may fail without a break before the pods are deleted all the same."""

_MAX_ERROR_LENGTH = 500


def awaited(snapshot: JobSnapshot, status: TrainingJobStatus) -> list[Pod]:
    """Returns the pods whose uploads the job waits for before it lets its pods go."""
    pods = uploaders(snapshot, status)
    return [] if pods and is_given_up(snapshot, status, pods) else pods


def wait_ended(snapshot: JobSnapshot) -> float:
    """Returns when the job last waited for an upload, or 0 if it never has."""
    if (condition := snapshot.job.status.condition(CONDITION)) is None:
        return 0.0
    return snapshot.now if condition.status == "True" else _since(snapshot)


def uploaders(snapshot: JobSnapshot, status: TrainingJobStatus) -> list[Pod]:
    """Returns the pods without a notice that upload an ended attempt's save, or are about to."""
    reports = snapshot.records.reports
    return [
        pod
        for pod in snapshot.reporting_pods
        if (reports[pod.uid].uploading or _has_yet_to_answer(snapshot, status, pod))
        and _can_be_kept(snapshot, pod)
    ]


def _can_be_kept(snapshot: JobSnapshot, pod: Pod) -> bool:
    """Returns whether the pod's sidecar goes on for as long as the operator leaves it alone."""
    return not (pod.deleting or pod.finished or snapshot.is_leaving(pod))


def _has_yet_to_answer(snapshot: JobSnapshot, status: TrainingJobStatus, pod: Pod) -> bool:
    """Returns whether a pod holds a new save, and has not seen yet that its attempt has ended.

    A sidecar reports `uploading` only after that, and the plan that ends an attempt deletes pods.
    """
    attempt = snapshot.attempt
    if status.phase == "Running" or attempt is None or not snapshot.records.connected:
        return False
    if snapshot.attempt_phase is Phase.ENDED:
        is_late = snapshot.now > (attempt.ending_since or 0) + ANSWER_SECONDS
        if is_late or snapshot.records.reports[pod.uid].ending:
            return False
    return holds_new_save(snapshot, pod.uid)


def holds_new_save(snapshot: JobSnapshot, uid: str) -> bool:
    """Returns whether a pod holds a shard that is in no storage, and newer than every commit."""
    report = snapshot.records.reports.get(uid)
    copies = [c for c in report.copies or () if not (c.stored or c.abandoned)] if report else []
    commits = snapshot.records.commits.values()
    return any(all(copy.save.step > commit.step for commit in commits) for copy in copies)


def with_other_copies(snapshot: JobSnapshot, uploading: list[Pod]) -> dict[str, Pod]:
    """Returns, by UID, the uploading pods and those that could take over if one were lost."""
    holders = [
        pod
        for pod in snapshot.reporting_pods
        if holds_new_save(snapshot, pod.uid) and _can_be_kept(snapshot, pod)
    ]
    return {pod.uid: pod for pod in [*uploading, *holders]}


def is_given_up(snapshot: JobSnapshot, status: TrainingJobStatus, pods: list[Pod]) -> bool:
    """Returns whether a user's `--force` or a lasting error has ended the wait for `pods`."""
    if commands.pending(snapshot, snapshot.job.status, FORCE):
        return True
    if last_reason(snapshot) == STORAGE_ERROR and error_of(snapshot, pods):
        return snapshot.now >= _since(snapshot) + GIVE_UP_SECONDS
    # The saves of an attempt that has ended since then get a wait of their own.
    last_end = status.history[-1].time.timestamp() if status.history else 0.0
    return last_reason(snapshot) == GIVEN_UP and _since(snapshot) >= last_end


def error_of(snapshot: JobSnapshot, pods: list[Pod]) -> str | None:
    """Returns what keeps one of the pods from uploading, or the operator from hearing of it."""
    if not snapshot.records.connected:
        return "the store is unreachable"
    errors = (snapshot.records.reports[pod.uid].storage_error for pod in pods)
    return next((error[:_MAX_ERROR_LENGTH] for error in errors if error), None)


def last_reason(snapshot: JobSnapshot) -> str | None:
    """Returns the reason that `WaitingForUpload` had before this plan, if the job had it."""
    condition = snapshot.job.status.condition(CONDITION)
    return condition.reason if condition else None


def _since(snapshot: JobSnapshot) -> float:
    """Returns when `WaitingForUpload` got the reason that it had before this plan."""
    condition = snapshot.job.status.condition(CONDITION)
    assert condition
    return condition.last_transition_time.timestamp()
