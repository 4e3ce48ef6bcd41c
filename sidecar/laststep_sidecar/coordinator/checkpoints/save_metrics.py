"""Updates the job's `SaveMetrics` record, from which the operator serves Prometheus metrics."""

from collections.abc import Sequence
from dataclasses import replace

from laststep_common.protocol.messages import SaveResult
from laststep_store.schema.records import (
    CheckpointState,
    Commit,
    Histogram,
    Report,
    SaveMetrics,
    Stage,
)


def with_commit(
    save_metrics: SaveMetrics,
    commit: Commit,
    result: SaveResult,
    commit_seconds: float,
    rescued_seconds: float,
) -> SaveMetrics:
    """Returns the metrics with one more committed save's durations and size added."""
    seconds, reason = result.seconds + commit_seconds, commit.reason
    stages: dict[Stage, float] = {
        "stall": result.stall_seconds,
        "write": max(result.seconds - result.stall_seconds, 0.0),
        "commit": commit_seconds,
    }
    return replace(
        save_metrics,
        save_seconds={
            **save_metrics.save_seconds,
            reason: save_metrics.save_seconds.get(reason, Histogram()).observe(seconds),
        },
        stage_seconds=save_metrics.stage_seconds
        | {
            stage: save_metrics.stage_seconds.get(stage, Histogram()).observe(spent)
            for stage, spent in stages.items()
        },
        saved_bytes=save_metrics.saved_bytes + commit.size,
        rescued_seconds=save_metrics.rescued_seconds + rescued_seconds,
        last_save_seconds=seconds,
        last_stall_seconds=result.stall_seconds,
    )


def with_inherited(
    save_metrics: SaveMetrics, commit: Commit, result: SaveResult, uploading_seconds: float
) -> SaveMetrics:
    """Returns the metrics with an earlier attempt's save added, which this attempt has committed.

    `uploading_seconds` is for how long this attempt has seen the save being uploaded.
    """
    uploaded = replace(result, seconds=result.seconds + uploading_seconds)
    return with_commit(save_metrics, commit, uploaded, 0.0, 0.0)


def rescued_by(commit: Commit, state: CheckpointState, reports: Sequence[Report]) -> float:
    """Estimates the seconds of training that would have been lost without a preemption's save.

    That is the time spent on the steps since the previous checkpoint. The result is 0 for a save
    that was made for any other reason.
    """
    if commit.reason != "preemption":
        return 0.0
    earlier = [outcome.save.step for outcome in state.outcomes if outcome.kept]
    safe = max(earlier, default=state.resume.step if state.resume else 0)
    trained = max(report.measures.training_seconds for report in reports)
    pace = max(report.step_seconds or 0.0 for report in reports)
    steps = max(commit.step - safe, 0)
    # Without a pace, the attempt has only just begun.
    return min(steps * pace, trained) if pace or not steps else trained
