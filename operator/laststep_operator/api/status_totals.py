"""The parts of the status that add up over a job's whole life. Their size is constant."""

from datetime import datetime
from typing import Literal, get_args

from pydantic import Field

from laststep_operator.api.base import Model

Part = Literal[
    "waiting", "starting", "restoring", "training", "save_stall", "repeated_work", "suspended"
]
PARTS: tuple[Part, ...] = get_args(Part)


class Booked(Model):
    """How much of what an attempt's ranks have measured is already counted."""

    since: datetime = Field(description="When its ranks were first seen to be past the gate.")
    step: int = Field(0, description="The count of completed steps.")
    restore_seconds: float = Field(0.0, description="Spent loading the checkpoint.")
    stall_seconds: float = Field(0.0, description="Held up by saves.")
    training_seconds: float = Field(0.0, description="Spent on steps.")
    joules: float = Field(0.0, description="Used by its GPUs.")


class Goodput(Model):
    """Every second from the job's creation to `until`, in exactly one of seven parts."""

    waiting_seconds: float = Field(0.0, description="For capacity, a queue or a back-off.")
    starting_seconds: float = Field(0.0, description="From having nodes to all ranks' `join`.")
    restoring_seconds: float = Field(0.0, description="Verifying and loading a checkpoint.")
    training_seconds: float = Field(0.0, description="On steps that the job had not done before.")
    save_stall_seconds: float = Field(0.0, description="Held up by saves.")
    repeated_work_seconds: float = Field(
        0.0, description="On steps that were done before, and on one that a failure cut short."
    )
    suspended_seconds: float = Field(0.0, description="Suspended, or failed until a retry.")
    until: datetime = Field(description="The moment up to which the parts add up.")
    current: Part | None = Field(
        None, description="The part that the time since then seems to be; none once it has ended."
    )
    furthest_step: int = Field(0, description="The highest count that an ended attempt reached.")
    booked: Booked | None = Field(None, description="The operator's place in the running attempt.")

    def at(self, now: float) -> dict[Part, float]:
        """The seconds of each part, which add up to the job's age, or to its life once it ended."""
        seconds: dict[Part, float] = {part: getattr(self, f"{part}_seconds") for part in PARTS}
        if self.current:
            seconds[self.current] += max(now - self.until.timestamp(), 0.0)
        return seconds


NoticeSource = Literal["taint", "condition", "agent", "annotation", "eviction", "sigterm", "other"]
NoticeOutcome = Literal["saved", "missed", "forwarded", "withdrawn"]


class Totals(Model):
    """Counts over the job's whole life."""

    steps_lost: int = Field(0, description="Completed steps that no checkpoint held.")
    steps_unconfirmed: int = Field(
        0, description="Those of them that the next attempt may yet find in an uncommitted save."
    )
    hangs: int = Field(0, description="Attempts that the watchdog ended.")
    restores: int = Field(0, description="Attempts that loaded a checkpoint.")
    joules: float | None = Field(None, description="The energy that its GPUs used, by NVML.")
    notices: dict[str, dict[str, int]] = Field({}, description="By source, and then by outcome.")
    open_notice: NoticeSource | None = Field(
        None, description="The source of a notice that has no outcome yet."
    )
    notice_margin_seconds: float | None = Field(
        None, description="From the last notice's final commit to its deadline; negative if late."
    )
