"""A TrainingJob's `status`. It is all that the operator remembers of a job."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from laststep_common.protocol.messages import MAX_FINDINGS, Reason
from laststep_operator.api.base import Model
from laststep_operator.api.status_totals import Goodput, Totals

Phase = Literal["Pending", "Running", "Restarting", "Suspended", "Succeeded", "Failed"]

Cause = Literal[
    "Completed",
    "Preempted",
    "WorkerLost",
    "Suspended",
    "SpecChanged",
    "Resized",
    "Restarted",
    "StoreReset",
    "FreeExit",
    "RankFailed",
    "Hung",
    "Fatal",
    "DeadlineExceeded",
]

MAX_HISTORY = 10


class Condition(Model):
    """One aspect of the job's state."""

    type: str = Field(description="What the condition is about.")
    status: Literal["True", "False", "Unknown"] = Field(description="Whether it holds.")
    reason: str = Field(description="Why, in one word.")
    message: str = Field("", description="Why, for people.")
    last_transition_time: datetime = Field(description="When `status` last changed.")


class CheckpointStatus(Model):
    """A committed checkpoint."""

    uuid: str = Field(description="Its identity.")
    step: int = Field(description="The count of completed steps that it holds.")
    reason: Reason = Field(description="Why it was saved.")
    timestamp: datetime = Field(description="When it was committed.")
    directory: str = Field(description="Where it is.")
    metrics: dict[str, float] = Field({}, description="What the script gave `job.save`.")
    not_finite: str | None = Field(None, description="A part of it that holds NaN or infinity.")


class AttemptEnd(Model):
    """How one attempt ended, by its first cause."""

    attempt: int = Field(description="The attempt's number.")
    cause: Cause = Field(description="The first cause.")
    message: str = Field(description="What happened, for people.")
    time: datetime = Field(description="When it ended.")
    step: int = Field(0, description="The last step that it was seen to complete.")
    steps_lost: int = Field(0, description="Completed steps that no checkpoint holds.")
    steps_recovered: int = Field(
        0, description="Steps that the next attempt found in a save that was not committed."
    )
    training_seconds: float = Field(0.0, description="For how long its ranks trained.")
    worker: int | None = Field(None, description="The worker that the cause lay with.")
    rank: int | None = Field(None, description="The rank that the cause lay with.")
    node: str | None = Field(None, description="That worker's node.")
    exit_code: int | None = Field(None, description="The rank's exit code.")
    signal: str | None = Field(None, description="The signal that killed it, or OOMKilled.")
    log: str | None = Field(None, description="Its last lines; for a hang, the ranks' stacks.")
    shortage: str | None = Field(
        None, description="The resource that a node ran out of, if it evicted a worker for that."
    )


class LossChange(Model):
    """When the reported loss last changed. It tells one overflow from a loss that stays NaN."""

    step: int = Field(description="The count of completed steps at that time.")
    steps_between: int = Field(description="The steps since the change before.")


class Straggler(Model):
    """The rank that the others keep waiting for."""

    rank: int = Field(description="Its rank.")
    worker: int = Field(description="The worker that runs it.")
    node: str | None = Field(None, description="That worker's node.")
    slower_percent: int = Field(description="How much longer it works on a step than the others.")


class ScriptEdit(Model):
    """Something that the script builds differently than when its checkpoint was saved."""

    item: str = Field(description="What was edited.")
    message: str = Field(description="The old and the new value, and which of them holds.")
    attempt: int = Field(description="The attempt that first noticed the edit.")


class ResumeDifference(Model):
    """Something that a resume did not bring back as it was."""

    item: str = Field(description="What differs.")
    step: int = Field(description="The count of completed steps at which it was seen to differ.")
    message: str = Field(description="How it differs.")
    attempt: int = Field(description="The attempt that found the difference.")
    rank: int = Field(description="A rank on which it differs.")


class Chronicle(Model):
    """An outline of the job's whole life, thinned to a fixed size, for `laststep report`."""

    attempts: list[str] = Field([], description="FIRST LAST START TRAINING END STEPS_LOST CAUSE")
    saves: list[str] = Field([], description="TIME ATTEMPT ORDINAL STEP SECONDS OUTCOME REASON")
    notices: list[str] = Field([], description="TIME SECONDS KIND SOURCE")
    metric: str = Field("", description="The reported metric that `curve` follows.")
    curve: list[str] = Field([], description="TIME STEP VALUE")


class Placement(Model):
    """The job's wait for nodes, while there is one."""

    spares: bool = Field(False, description="Whether the wait is beside a running attempt.")
    waiting_since: datetime | None = Field(
        None, description="Since when a pod has found no node. `fallback.after` counts from here."
    )
    holding_since: datetime | None = Field(
        None,
        description="Since when it has held pods that it cannot use without more. "
        "`placementTimeout` counts from here.",
    )
    releases: int = Field(0, description="How often it has let go of them in this wait.")
    retry_time: datetime | None = Field(None, description="When it will ask for pods again.")


class AcceptedSpec(Model):
    """The spec from which pods are made until an edit of it has been tried."""

    revision: str = Field(description="The label `laststep.dev/revision` of its pods.")
    spec: str = Field(description="The spec, as JSON.")
    refused_revision: str | None = Field(None, description="The revision of an edit that failed.")


class TrainingJobStatus(Model):
    """The job as the operator last saw it."""

    phase: Phase = Field("Pending", description="Where the job is in its life.")
    message: str = Field("", description="What it is doing or waiting for, or why it ended.")
    observed_generation: int = Field(0, description="The generation that this status describes.")
    step: int = Field(0, description="The count of completed steps.")
    metrics: dict[str, float] = Field({}, description="What the script last gave `job.report`.")
    not_finite_metrics: dict[str, str] = Field(
        {}, description="The metrics that it last reported as `nan`, `inf` or `-inf`."
    )
    loss_change: LossChange | None = None
    train_state: dict[str, str] = Field({}, description="The script's `laststep.TrainState`.")
    workers: int = Field(0, description="The workers of the running attempt.")
    selector: str = Field("", description="Selects the job's pods, for `kubectl scale`.")
    attempts: int = Field(0, description="Attempts started so far.")
    preemptions: int = Field(0, description="Attempts ended by a notice or a lost worker.")
    failures: int = Field(0, description="Attempts that failed, over the job's whole life.")
    recent_failures: int = Field(
        0, description="Failures since the last commit that advanced the step."
    )
    goodput: Goodput | None = Field(None, description="Where the job's time has gone.")
    totals: Totals = Field(Totals(), description="Notices, lost steps and energy, so far.")
    straggler: Straggler | None = Field(None, description="The rank that holds the rest back.")
    edits: list[ScriptEdit] = Field(
        [], description=f"The last {MAX_FINDINGS} edits of the script that a resume has noticed."
    )
    differences: list[ResumeDifference] = Field(
        [], description=f"The first {MAX_FINDINGS} items in which a resume was not exact."
    )
    last_checkpoint: CheckpointStatus | None = Field(None, description="What a restart resumes.")
    best_checkpoint: CheckpointStatus | None = Field(None, description="By `checkpoint.best`.")
    save_interval: str | None = Field(None, description="The time between saves, and why.")
    notice_seconds: float | None = Field(
        None, description="The shortest notice that its nodes and its grace period give."
    )
    stop_reason: str | None = Field(None, description="What the script gave `job.stop`.")
    start_time: datetime | None = Field(None, description="When it was created or last resumed.")
    next_attempt_time: datetime | None = Field(None, description="The end of the back-off.")
    next_resize_time: datetime | None = Field(
        None, description="When it will grow, if the pods that have come back stay."
    )
    placement: Placement | None = None
    accepted_spec: AcceptedSpec | None = None
    completion_time: datetime | None = Field(None, description="When it succeeded or failed.")
    longest_seconds: dict[str, float] = Field(
        {}, description="The longest that each activity has taken; the watchdog's basis."
    )
    commands_done: dict[str, str] = Field(
        {}, description="The last value carried out of each command annotation, by its verb."
    )
    history: list[AttemptEnd] = Field([], description=f"The last {MAX_HISTORY} attempts' ends.")
    chronicle: Chronicle | None = Field(None, description="An outline of its whole life.")
    conditions: list[Condition] = Field([], description="The standard conditions.")

    def all_metrics(self) -> dict[str, float]:
        """Return what the script last reported, with the values that are not finite first."""
        return {name: float(text) for name, text in self.not_finite_metrics.items()} | self.metrics

    def condition(self, type: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == type), None)
