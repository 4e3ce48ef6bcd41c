"""Defines the parts of the status that add up over a job's whole life, in constant space."""

from datetime import datetime
from typing import Literal, get_args

from pydantic import Field

from laststep_operator.api.values import Model

Part = Literal[
    "waiting", "starting", "restoring", "training", "save_stall", "repeated_work", "suspended"
]
"""The kinds of time into which `Goodput` divides a job's life."""
PARTS: tuple[Part, ...] = get_args(Part)


class CountedProgress(Model):
    """Records the running attempt's time and energy at the last update, so none counts twice."""

    since: datetime = Field(
        description="When the attempt's ranks were first seen past the start barrier."
    )
    step: int = Field(0, description="How many steps were complete at the last count.")
    restore_seconds: float = Field(
        0.0, description="The seconds spent loading the checkpoint that are already counted."
    )
    stall_seconds: float = Field(
        0.0, description="The seconds spent waiting for saves that are already counted."
    )
    training_seconds: float = Field(
        0.0, description="The seconds spent on steps that are already counted."
    )
    joules: float = Field(0.0, description="The GPU energy that is already counted.")


class Goodput(Model):
    """Divides the time from the job's creation to `until` into training and kinds of overhead."""

    waiting_seconds: float = Field(
        0.0, description="The seconds spent waiting for capacity, in a queue, or in a backoff."
    )
    starting_seconds: float = Field(
        0.0,
        description="The seconds from having nodes until every rank has called `laststep.join`.",
    )
    restoring_seconds: float = Field(
        0.0, description="The seconds spent verifying and loading checkpoints."
    )
    training_seconds: float = Field(
        0.0, description="The seconds spent on steps that the job had not done before."
    )
    save_stall_seconds: float = Field(
        0.0, description="The seconds for which saves held up training."
    )
    repeated_work_seconds: float = Field(
        0.0,
        description="The seconds spent on steps that were done before, or that a failure cut "
        "short.",
    )
    suspended_seconds: float = Field(
        0.0,
        description="The seconds for which the job was suspended, or had failed and awaited a "
        "retry.",
    )
    spare_seconds: float | None = Field(
        None,
        description="The seconds for which spares held nodes, added up over the spares. They pass "
        "beside the other seconds, and are the price of `spec.spares`.",
    )
    until: datetime = Field(description="The time up to which the seconds have been counted.")
    current: Part | None = Field(
        None,
        description="The part to which the time since `until` probably belongs. It is absent once "
        "the job has ended.",
    )
    furthest_step: int = Field(0, description="The highest step that any ended attempt reached.")
    booked: CountedProgress | None = Field(
        None, description="How much of the running attempt the operator has already counted."
    )

    def at(self, now: float) -> dict[Part, float]:
        """Returns the seconds of training and of each overhead, up to `now` or the job's end."""
        seconds: dict[Part, float] = {part: getattr(self, f"{part}_seconds") for part in PARTS}
        if self.current:
            seconds[self.current] += max(now - self.until.timestamp(), 0.0)
        return seconds


NoticeSource = Literal["taint", "condition", "agent", "annotation", "eviction", "sigterm", "other"]
NoticeOutcome = Literal["saved", "missed", "forwarded", "withdrawn"]


class AssumedResume(Model):
    """Names the protected checkpoint that `stepsLost` relies on, until an attempt has resumed."""

    attempt: int = Field(description="The attempt whose lost steps were counted from it.")
    step: int = Field(description="The step of the protected checkpoint.")
    durable_step: int = Field(description="The step that the job would resume without it.")
    rollback: str = Field(
        "", description="The last rollback before it, by which a later rollback is recognized."
    )


class Totals(Model):
    """Holds counts that add up over the job's whole life."""

    steps_lost: int = Field(
        0, description="How many completed steps were in no checkpoint, and had to be repeated."
    )
    steps_unconfirmed: int = Field(
        0,
        description="How many of the lost steps the next attempt may still recover from an "
        "uncommitted save.",
    )
    steps_unprotected: int = Field(
        0,
        description="How many of the lost steps were in a protected checkpoint that did not "
        "become durable.",
    )
    assumed_resume: AssumedResume | None = None
    hangs: int = Field(0, description="How many attempts were ended because they hung.")
    promotions: int = Field(0, description="How many spares have taken a worker's place.")
    restores: int = Field(0, description="How many attempts loaded a checkpoint.")
    joules: float | None = Field(
        None, description="The energy that the job's GPUs have used, as NVML measures it."
    )
    notices: dict[str, dict[str, int]] = Field(
        {},
        description="How many preemption notices the job has had, by source and then by outcome.",
    )
    open_notice: NoticeSource | None = Field(
        None, description="The source of a notice that has no outcome yet."
    )
    notice_margin_seconds: float | None = Field(
        None,
        description="The seconds from when the last notice's final save was protected or "
        "committed to its deadline. It is negative if the save was late.",
    )
