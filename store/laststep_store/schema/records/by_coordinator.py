"""x."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from laststep_common.protocol.messages import (
    AnyReason,
    Committed,
    Decision,
    Gate,
    Save,
)
from laststep_store.schema.records.by_operator import (
    Attempt,
    Best,
    Rollback,
)
from laststep_store.schema.records.histogram import (
    Histogram,
)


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
    latency: Histogram = field(default_factory=Histogram)
    """From opening to decision, over all attempts."""
    saved_for_sigterm: bool = False
    """Whether the last save was decided while a worker had a SIGTERM, and so has answered it."""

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
        return None if self.audited == name else name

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


Stage = Literal["stall", "write", "commit"]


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
