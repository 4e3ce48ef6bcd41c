"""x."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from laststep_common.protocol.codec import Otherwise
from laststep_common.protocol.messages import (
    AnyReason,
    Launch,
)


@dataclass(frozen=True)
class Best:
    metric: str
    mode: Annotated[Literal["min", "max", "unknown"], Otherwise("unknown")]
    """If `unknown`, none is the best, and all that have the metric are kept."""

    def badness(self, metrics: Mapping[str, float]) -> float:
        return metrics[self.metric] if self.mode == "min" else -metrics[self.metric]


@dataclass(frozen=True)
class Rollback:
    step: int
    id: str = ""


def in_object_storage(path: str) -> bool:
    return not path.startswith("/")


@dataclass(frozen=True)
class Policy:
    """What a sidecar needs of the spec. All but `every_steps` may change within an attempt."""

    path: str | None = None
    every_seconds: float | None = None
    every_steps: int | None = None
    keep: int = 3
    best: Best | None = None
    pinned_steps: tuple[int, ...] = ()
    init_from: str | None = None
    rollback: Rollback | None = None
    adopt: bool = False
    notice_signal: str = "SIGTERM"
    timeouts: dict[str, float] = field(default_factory=dict)
    """The user's own, by activity."""
    longest_seconds: dict[str, float] = field(default_factory=dict)
    """What earlier attempts have seen, by activity."""
    handover: bool = False
    """The operator may answer a SIGTERM with a handover, so it need not interrupt at once."""


@dataclass(frozen=True)
class Attempt:
    """The operator's. Its token also stands in a key of its own, for as long as it may commit."""

    job_uid: str
    number: int
    token: str
    stage: Annotated[Literal["running", "ending", "ended"], Otherwise("running")]
    """While it is ending, every live worker stops its ranks and says so."""
    members: tuple[str, ...] = ()
    """Pod UIDs, in the order of their ranks."""
    revision: str = ""
    ranks_per_worker: int = 1
    per_worker: bool = False
    master_address: str = ""
    master_port: int = 0
    policy: Policy = field(default_factory=Policy)
    must_resume: bool = False
    """The job has had a checkpoint, so finding none is an error."""
    ending_since: float | None = None
    for_failure: bool = False
    """It is ending because a rank exited, rather than ranks exiting because it is ending."""
    linger_seconds: float = 0.0
    dump_stacks: bool = False
    exit_code: int | None = None
    """Set when the job is over."""
    workers: tuple[int, ...] = ()
    """The members' worker numbers, in a job that goes on with gaps among them."""

    def worker_at(self, position: int) -> int:
        return self.workers[position] if position < len(self.workers) else position

    @property
    def world_size(self) -> int:
        return len(self.members) * self.ranks_per_worker

    def launch(self, position: int, directory: str | None) -> Launch:
        return Launch(
            self.number,
            position,
            len(self.members),
            self.ranks_per_worker,
            self.per_worker,
            self.master_address,
            self.master_port,
            directory,
        )


EndCause = Literal["", "Suspended", "DeadlineExceeded", "Resized", "SpecChanged", "Restarted"]
"""The causes in a job's `status.history` that a change of the spec or a command can lead to."""


@dataclass(frozen=True)
class Request:
    """The operator's wish for a save. One with a token holds only for that attempt."""

    id: str
    reason: AnyReason
    token: str = ""
    interrupts: bool = False
    causes: tuple[str, ...] = ()
    since: float = 0.0
    deadline: float | None = None
    worker: int | None = None
    """The position of the member whose deadline that is."""
    switch_at: float | None = None
    """In a handover: when it begins to interrupt, even if the operator is away by then."""
    terminating: tuple[str, ...] = ()
    """In a handover: the pods whose SIGTERM `switch_at` has taken into account."""
    stop: str | None = None
    """End the loop, for this reason."""
    end_cause: Annotated[EndCause, Otherwise("")] = ""
    """The cause that the attempt's end is recorded with. If empty, it follows from `reason`."""
    notice_kind: str = ""
    """The sort of signal that the first of `causes` came from, such as `taint` or `eviction`."""
