"""x."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from laststep_common.protocol.messages import (
    Difference,
    Edit,
    File,
    LauncherStatus,
    Measures,
    SaveResult,
    StepSeries,
    Stop,
    Vote,
)
from laststep_store.schema.records.by_coordinator import (
    VerifyRequest,
)

LEASE_SECONDS = 8


@dataclass(frozen=True)
class VerifyResult:
    inspection: VerifyRequest
    files: tuple[File, ...] = ()
    """Those that had no checksum."""
    damage: str | None = None
    missing: str | None = None
    """The file, if the damage is that this worker cannot see it."""
    part: str | None = None
    """A file in the checkpoint's folder that lists `files`, if they are too many for a record."""


@dataclass(frozen=True)
class Report:
    """A sidecar's summary of its launcher and ranks."""

    launcher: LauncherStatus | None = None
    attached: bool = False
    """The launcher is still there."""
    token: str = ""
    """The attempt that the rest is about."""
    joined: int = 0
    step: int | None = None
    """The highest, once any rank is past the gate."""
    step_seconds: float | None = None
    stalled: bool = False
    activities: tuple[str, ...] = ()
    beat: int = 0
    waiting: bool = False
    vote: Vote | None = None
    stop: Stop | None = None
    saves_begun: int = 0
    results: tuple[SaveResult, ...] = ()
    """Merged over the worker's ranks."""
    ended_at: tuple[int, ...] = ()
    """The distinct steps at which ranks have ended the loop."""
    conflict: str | None = None
    """How its ranks differ about a save."""
    findings: VerifyResult | None = None
    wants: tuple[str, ...] = ()
    """The checkpoints that its ranks last asked for as `job.best`."""
    storage_error: str | None = None
    """Why the sidecar cannot get on with the checkpoints just now."""
    ending: bool = False
    """It has seen that the attempt is ending, and so was alive after whatever ended it."""
    rewound: bool = False
    """The store has forgotten something that this worker acted on."""
    metrics: dict[str, float] = field(default_factory=dict)
    train_state: dict[str, int | float | bool] = field(default_factory=dict)
    measures: Measures = field(default_factory=Measures)
    """Merged over the worker's ranks."""
    edits: tuple[Edit, ...] = ()
    differences: tuple[Difference, ...] = ()
    saves_unasked: bool = False
    """Whether all of its ranks follow `Decision.max_unsaved_steps`."""
    not_finite_metrics: dict[str, str] = field(default_factory=dict)
    """The metrics whose latest value is `nan`, `inf` or `-inf`, which JSON cannot hold."""
    uploading: str | None = None
    """The token of an earlier attempt whose last save it is still uploading, to be adopted."""


@dataclass(frozen=True)
class StepHistory:
    """A sidecar's copy of one rank's recorded steps, for an attempt that trains them again."""

    setup: str
    """A checksum of the job's spec and size. Steps of another setup may rightly differ."""
    series: tuple[StepSeries, ...] = ()


def slowest_step_seconds(reports: Iterable[Report]) -> float | None:
    return max((report.step_seconds for report in reports if report.step_seconds), default=None)
