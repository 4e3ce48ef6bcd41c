"""What an attempt's end does to the job: the counters, the back-off, and whether it goes on."""

import itertools
import math
from typing import Any

from laststep_operator.api.status import MAX_HISTORY, AttemptEnd, Phase, TrainingJobStatus
from laststep_operator.plan import formatting
from laststep_operator.plan.snapshot import JobSnapshot, moment

MAX_BACKOFF_SECONDS = 300.0
FUTILE_WITHIN_SECONDS = 600.0
PREEMPTIONS_WITHOUT_PAUSE = 4

_PREEMPTIONS = ("Preempted", "WorkerLost")
FAILURES = ("RankFailed", "Hung", "Fatal")


def backoff_seconds(in_a_row: int) -> float:
    """The first restart after progress is immediate."""
    return 0.0 if in_a_row <= 1 else min(2.0 ** min(in_a_row - 1, 10), MAX_BACKOFF_SECONDS)


def after(snapshot: JobSnapshot, status: TrainingJobStatus, end: AttemptEnd) -> TrainingJobStatus:
    failed = end.cause in FAILURES
    status = status.model_copy(
        update={
            "history": [*status.history, end][-MAX_HISTORY:],
            "preemptions": status.preemptions + (end.cause in _PREEMPTIONS),
            "failures": status.failures + failed,
            "recent_failures": status.recent_failures + failed,
        }
    )
    if end.cause == "Completed":
        stopped = f"stopped at step {end.step}: {status.stop_reason}"
        finished = f"finished at step {end.step}" if end.step else "finished"
        return finish(snapshot, status, "Succeeded", stopped if status.stop_reason else finished)
    if end.cause == "Fatal":
        return finish(snapshot, status, "Failed", end.message)
    if failed and status.recent_failures > (most := snapshot.job.spec.max_failures):
        failures = formatting.count(status.recent_failures, "failure")
        message = f"{end.message}; {failures} without progress, and maxFailures is {most}"
        return finish(snapshot, status, "Failed", message)
    delay = backoff_seconds(status.recent_failures if failed else _futile_attempts(status))
    update: dict[str, Any] = {
        "phase": "Restarting",
        "message": end.message,
        "next_attempt_time": moment(math.ceil(snapshot.now + delay)) if delay else None,
    }
    return status.model_copy(update=update)


def finish(
    snapshot: JobSnapshot, status: TrainingJobStatus, phase: Phase, why: str
) -> TrainingJobStatus:
    return status.model_copy(
        update={
            "phase": phase,
            "message": why,
            "completion_time": moment(snapshot.now),
            "next_attempt_time": None,
        }
    )


def _futile_attempts(status: TrainingJobStatus) -> int:
    """They are no failures, but a job that gets nowhere must not be restarted without pause.

    It may be causing its own interruptions, by a probe that fails or a disk that it fills.
    """
    last = status.history[-1]
    free = last.cause == "FreeExit"

    def futile(end: AttemptEnd) -> bool:
        recent = (last.time - end.time).total_seconds() < FUTILE_WITHIN_SECONDS
        alike = end.cause == "FreeExit" if free else end.cause in _PREEMPTIONS and recent
        return alike and end.step == last.step

    count = sum(1 for _ in itertools.takewhile(futile, reversed(status.history)))
    return count if free else count - PREEMPTIONS_WITHOUT_PAUSE
