"""The records of one job. Each has one writer, named in its docstring.

They are stored as JSON. Readers ignore unknown fields and new fields have defaults, so the
processes of different releases can share a store. Every enum says, with `Otherwise`, what a value
that a later release has added is read as.
"""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from laststep_common.protocol.codec import Otherwise
from laststep_common.protocol.messages import (
    AnyReason,
    Committed,
    Decision,
    Difference,
    Edit,
    File,
    Gate,
    Launch,
    LauncherStatus,
    Measures,
    Save,
    SaveResult,
    StepSeries,
    Stop,
    Vote,
)

LEASE_SECONDS = 8
SAVE_SECONDS_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 30, 60, 120, 300, 600)
ROUND_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

Stage = Literal["stall", "write", "commit"]


@dataclass(frozen=True)
class Histogram:
    counts: tuple[int, ...] = ()
    """Per bucket, not cumulative; the last is for all that is slower. Empty at first."""
    total: float = 0.0

    def observe(
        self, seconds: float, bounds: Sequence[float] = SAVE_SECONDS_BUCKETS
    ) -> "Histogram":
        counts = self.counts or (0,) * (len(bounds) + 1)
        bucket = bisect.bisect_left(bounds, seconds)
        counts = tuple(count + (index == bucket) for index, count in enumerate(counts))
        return Histogram(counts, self.total + seconds)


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


@dataclass(frozen=True)
class Rounds:
    """The coordinator's account of the attempt's rounds."""

    token: str
    version: int = 0
    """Rises with every write, so that a store that went back in time is noticed."""
    gate: Gate = "closed"
    closed: int = 0
    open: bool = False
    """Whether round `closed + 1` is open."""
    decisions: tuple[Decision, ...] = ()
    answered: tuple[str, ...] = ()
    """Requests that have had their save."""
    aborts: int = 0
    """In a row."""
    latency: Histogram = Histogram()
    """From opening to decision, over all attempts."""

    @property
    def interruption(self) -> Decision | None:
        return next((decision for decision in self.decisions if decision.interrupts), None)


@dataclass(frozen=True)
class UploadAdvice:
    """The coordinator's. It tells the workers of a job in object storage what only it knows."""

    token: str
    compared: int = 0
    """The saves with a lower ordinal have been compared by the metric of `checkpoint.best`."""
    contenders: tuple[int, ...] = ()
    """The ordinals of those among them that may still become the best checkpoint."""


@dataclass(frozen=True)
class VerifyRequest:
    """Asks each worker to read its share of a checkpoint's files."""

    name: str
    manifest_checksum: str
    verify: bool
    """Compare the known checksums too, rather than only take the missing ones."""
    checksummed: bool
    """If not, there may also be files that the manifest does not list."""
    root: str | None = None
    """Where the checkpoint lies, if not in the job's own path."""

    @property
    def is_audit(self) -> bool:
        """No resume, and no checksum is missing: every file is compared, for `job.best`."""
        return self.checksummed and not self.verify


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
class Outcome:
    save: Save
    time: float
    seconds: float = 0.0
    error: str | None = None
    kept: bool = True
    not_finite: str | None = None
    """Names a part of the saved state that holds NaN or infinity."""


@dataclass(frozen=True)
class CheckpointState:
    """The coordinator's account of the attempt's checkpoints."""

    token: str
    version: int = 0
    first_sequence: int = 1
    ready: bool = False
    """`resume` is chosen and verified."""
    resume: Committed | None = None
    best: Committed | None = None
    rollback: Rollback | None = None
    """The last one that was made in this path."""
    inspection: VerifyRequest | None = None
    settled: int = 0
    outcomes: tuple[Outcome, ...] = ()
    """Of the last few saves."""
    tidied: int = -1
    """The value of `settled` up to which checksums and retention are done."""
    set_aside: tuple[str, ...] = ()
    """What was wrong with each checkpoint that this attempt found damaged."""
    spared: tuple[str, ...] = ()
    """Folders with a manifest and no marker, which are neither resumed nor deleted."""
    fatal: str | None = None
    audited: str | None = None
    """The last `best` that was found whole. `None` from a coordinator too old to audit."""
    reads_parts: bool = False
    """Whether the coordinator is new enough to know `VerifyResult.part`."""
    origin: str | None = None
    """What this attempt's saves descend from, for their done files. `None` if it adopts none."""

    @property
    def unaudited_best(self) -> str | None:
        name = self.best.name if self.best else None
        return None if self.audited in (None, name) else name

    @property
    def loop_has_ended(self) -> bool:
        return bool(self.last.save.end if self.last else self.resume and self.resume.end)

    @property
    def last(self) -> Outcome | None:
        return self.outcomes[-1] if self.outcomes else None

    def run(self, attempt: Attempt) -> str:
        """A run is named after the job that began it."""
        return self.resume.run if self.resume and not self.resume.root else attempt.job_uid


@dataclass(frozen=True)
class Commit:
    """The coordinator's. Writing it, under the attempt's token, is what commits a checkpoint."""

    uuid: str
    name: str
    sequence: int
    step: int
    reason: AnyReason
    timestamp: float
    world_size: int
    manifest_checksum: str
    checksummed: bool
    metrics: dict[str, float] = field(default_factory=dict)
    size: int = 0
    """Of the files that its manifest lists."""
    not_finite: str | None = None
    """Names a part of its state that holds NaN or infinity."""


def best_of(history: Iterable[Commit], best: Best | None) -> Commit | None:
    """Return the finite checkpoint with the best metric, and the earliest of several."""
    if best is None or best.mode == "unknown":
        return None
    rated = (c for c in history if best.metric in c.metrics and not c.not_finite)
    return min(
        rated, key=lambda commit: (best.badness(commit.metrics), commit.sequence), default=None
    )


@dataclass(frozen=True)
class SaveMetrics:
    """The coordinator's. It changes in the transaction that settles a save: once per save."""

    save_seconds: dict[str, Histogram] = field(default_factory=dict)
    """By `Reason`. Keys of a later release are kept as they are, here and in `stage_seconds`."""
    failed_saves: int = 0
    last_save_seconds: float | None = None
    last_stall_seconds: float | None = None
    stage_seconds: dict[str, Histogram] = field(default_factory=dict)
    saved_bytes: int = 0
    rescued_seconds: float = 0.0


@dataclass(frozen=True)
class Hang:
    activity: str
    seconds: float


@dataclass(frozen=True)
class WatchdogState:
    """The findings of the coordinator's watchdog."""

    token: str
    longest_seconds: dict[str, float] = field(default_factory=dict)
    hang: Hang | None = None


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
