"""The messages between a sidecar and its launcher and ranks.

Each side sends its whole state, never a change to it: a status goes up, orders come down. So a
lost, repeated or coalesced message does no harm, and a restarted sidecar needs no memory.

A message is one line of JSON. Readers ignore fields that they do not know, and new fields have
defaults, so that sidecars and libraries of different releases can talk. For the same reason every
enum says what a value that a later release has added is read as.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal, get_args

from laststep_common.protocol.codec import Otherwise

VERSION = 1
MAX_MESSAGE_BYTES = 1 << 20
MAX_DECLARED_BY_RANK = 128
MAX_METRICS = 32
MAX_SECTIONS = 32
MAX_GPUS = 64
MAX_NAME_LENGTH = 63
MAX_TEXT_LENGTH = 1024
MAX_LOG_LENGTH = 4096
MAX_FINDINGS = 16
"""How many edits, and how many differences, a rank, a worker or a job keeps."""
MAX_ITEM_LENGTH = 128
MAX_FINDING_LENGTH = 512
MAX_RECORDING_RANKS = 8
MAX_SERIES = 3
MAX_RECORDED_STEPS = 16
"""After one checkpoint."""
MAX_DIGESTS = 8
MAX_RATES = 8

BATCH, MODEL_INPUT, GENERATOR = "batch", "model input", "generator"
"""The items of `StepRecord.digests`. A generator's is its name followed by this word."""

TERMINATED = 143
"""The exit code of a launcher that a SIGTERM has ended."""

INTERRUPTED_EXIT_CODE = 75  # EX_TEMPFAIL: try again later
SOCKET_VARIABLE = "LASTSTEP_SOCKET"
TOKEN_VARIABLE = "LASTSTEP_ATTEMPT_TOKEN"
PRELOAD_VARIABLE = "LASTSTEP_PRELOAD"
"""`spec.preload` for the launcher, joined by commas."""
RANKS_VARIABLE = "LASTSTEP_RANKS_PER_WORKER"
"""Comes with `PRELOAD_VARIABLE`, since it decides the thread count that imports read."""

RUN_FOLDER = "/laststep/run"
"""In a pod: in RAM, and shared by the trainer and the sidecar."""
STAGING_FOLDER = "/laststep/staging"
"""Shared too, for checkpoints on their way to and from object storage."""

Reason = Literal["preemption", "suspend", "resize", "stop", "final", "manual", "hint", "periodic"]
"""Why a save is made. A save with several reasons takes the one that comes first here."""

REASONS: tuple[Reason, ...] = get_args(Reason)

End = Literal["total", "finish", "stop"]
"""How a loop ended. Only a run that reached its total can be continued with a larger one."""

# The same enums as the types of fields, which a later release may have filled.
AnyReason = Annotated[Reason, Otherwise("manual")]
AnyEnd = Annotated[End, Otherwise("finish")]
Gate = Annotated[Literal["closed", "open", "dismissed", "unknown"], Otherwise("unknown")]
"""Nobody writes `unknown`. Whoever reads it keeps the gate as it was."""


@dataclass(frozen=True)
class Hello:
    """The first line on every connection. The launcher has no rank."""

    version: int
    rank: int | None = None
    token: str = ""
    returning: bool = False
    """This very process has been welcomed before."""


@dataclass(frozen=True)
class Welcome:
    """The sidecar's answer to a `Hello`."""

    refusal: str | None = None


@dataclass(frozen=True, slots=True)  # a sidecar may hold 125,000
class File:
    name: str
    size: int
    checksum: str | None = None
    reader: int | None = None
    """The only rank that needs it, as long as the job keeps its shape."""


@dataclass(frozen=True)
class Stop:
    step: int
    reason: str


@dataclass(frozen=True)
class Vote:
    round: int
    fence: int


@dataclass(frozen=True)
class Decision:
    round: int
    step: int
    reason: AnyReason
    interrupts: bool = False
    stop: str | None = None
    max_unsaved_steps: int | None = None
    """From this step on, ranks save unasked once they are this many steps past their last save."""
    saves: bool = True
    """False for a round that only sets `max_unsaved_steps`, and once its save has failed."""
    supersedes: bool = False
    """Its save has time before a deadline, so a timed save that is under way should make way."""


@dataclass(frozen=True)
class Save:
    """One save. Every rank makes the same saves in the same order, so `ordinal` names it."""

    ordinal: int
    step: int
    reason: AnyReason
    interrupts: bool = False
    end: AnyEnd | None = None

    @property
    def blocking(self) -> bool:
        """Training will not go on after it."""
        return self.interrupts or self.end is not None


@dataclass(frozen=True)
class SaveResult:
    save: Save
    error: str | None = None
    """Names the rank."""
    files: tuple[File, ...] = ()
    seconds: float = 0.0
    stall_seconds: float = 0.0
    stop: Stop | None = None
    """A stop that is still to come, so that a run resumed from this save leaves at its step."""
    metrics: dict[str, float] = field(default_factory=dict)
    only_if_best: bool = False
    train_state: dict[str, int | float | bool] = field(default_factory=dict)
    not_finite: str | None = None
    """Names a part of the saved state that holds NaN or infinity."""
    superseded: bool = False
    """It was given up in favour of a newer save. `error` is set too, for older coordinators."""
    permanent: bool = False
    """The error lies in the files that the script writes, so another try would fail too."""


@dataclass(frozen=True)
class Committed:
    """A committed checkpoint, as far as a rank needs to know it."""

    uuid: str
    name: str
    step: int
    reason: AnyReason
    world_size: int
    run: str = ""
    root: str | None = None
    """The other run's path, for a checkpoint that is not this run's own."""
    end: AnyEnd | None = None
    stop: Stop | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    train_state: dict[str, int | float | bool] = field(default_factory=dict)
    not_finite: str | None = None


@dataclass(frozen=True)
class Timer:
    count: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Work:
    """How long a rank's recent steps took, less the time that it waited for other ranks."""

    rank: int
    median_seconds: float
    lower_quartile_seconds: float
    step_seconds: float = 0.0
    """The median of those same steps, with their waits."""


@dataclass(frozen=True)
class Measures:
    """What ranks have measured since they passed this attempt's gate.

    The three times do not overlap. Each grows when a restore, a save or a step ends.
    """

    restore_seconds: float = 0.0
    stall_seconds: float = 0.0
    """Held up by saves, or by the rounds that lead to them."""
    training_seconds: float = 0.0
    sections: dict[str, Timer] = field(default_factory=dict)
    joules: dict[str, float] = field(default_factory=dict)
    """By the GPU's UUID, since ranks and even pods may share one. Empty without NVML."""
    work: tuple[Work, ...] = ()


@dataclass(frozen=True)
class Edit:
    """Something that the script builds differently than when the checkpoint was saved."""

    item: str
    message: str


@dataclass(frozen=True)
class Difference:
    """Something that is not what it was in the run that this attempt continues."""

    item: str
    message: str
    step: int
    rank: int = 0
    """The sidecar fills this in, from the connection that the difference came through."""


@dataclass(frozen=True)
class StepRecord:
    """What one step must be like if it is trained again."""

    step: int
    """The count of steps that were complete when it began."""
    digests: dict[str, int] = field(default_factory=dict)
    """By item. What follows a slash in a key only keeps unlike digests from being compared."""
    rates: tuple[float, ...] = ()
    """The learning rates of the first parameter groups."""


@dataclass(frozen=True)
class StepSeries:
    """The recorded steps that one rank has trained since one checkpoint."""

    checkpoint: str
    """Its UUID."""
    edits: int = 0
    """A checksum of the edits that were applied on top of the checkpoint."""
    rates: tuple[float, ...] = ()
    """The learning rates at the checkpoint."""
    steps: tuple[StepRecord, ...] = ()


@dataclass(frozen=True)
class RankStatus:
    begun: bool = False
    """It is past the gate, so `step` is the real count."""
    step: int = 0
    total: int | None = None
    activity: str = "startup"
    """`startup`, `restore`, `step`, `save`, `section:NAME` or `done`."""
    beat: int = 0
    """Rises whenever the rank gets anywhere."""
    waiting: bool = False
    """For a round's decision."""
    heard: int = 0
    """The `version` of its orders."""
    vote: Vote | None = None
    stop: Stop | None = None
    saves_begun: int = 0
    results: tuple[SaveResult, ...] = ()
    """The oldest results that are not settled, and the first from `RankOrders.results_from`."""
    wants: str | None = None
    """A checkpoint that it is waiting to have as local files."""
    ended_at: int | None = None
    """The step at which it has ended the loop, until that save is settled."""
    metrics: dict[str, float] = field(default_factory=dict)
    train_state: dict[str, int | float | bool] = field(default_factory=dict)
    measures: Measures = field(default_factory=Measures)
    edits: tuple[Edit, ...] = ()
    differences: tuple[Difference, ...] = ()
    findings: int = 0
    """How often `edits` or `differences` has changed."""
    series: tuple[StepSeries, ...] = ()
    """After the checkpoint that it resumed from, and after its last two saves. Oldest first."""
    saves_unasked: bool = False
    """Whether its library is new enough to follow `Decision.max_unsaved_steps`."""
    not_finite_metrics: dict[str, str] = field(default_factory=dict)
    """The metrics whose latest value is `nan`, `inf` or `-inf`, which JSON cannot hold."""


@dataclass(frozen=True)
class RankOrders:
    version: int = 0
    """Never falls, unless the store went back in time."""
    gate: Gate = "closed"
    """Opens once every rank has joined. Dismissed: interrupted before that."""
    run: str = ""
    """Names the whole run, across attempts and recreated jobs."""
    directory: str | None = None
    """Where the ranks write checkpoints; `None` for a job that keeps none."""
    url: str | None = None
    resume: Committed | None = None
    resume_directory: str | None = None
    """Where to find it, if not in `directory`."""
    every_steps: int | None = None
    save_timeout: float | None = None
    open_round: int | None = None
    closed_rounds: int = 0
    """Every round up to this one is decided or aborted."""
    decisions: tuple[Decision, ...] = ()
    settled_saves: int = 0
    """Every save with a lower ordinal is committed or has failed."""
    saves_allowed: int | None = None
    """A background save waits until its ordinal is below this, so the stage cannot fill."""
    save_error: str | None = None
    """Why the last settled save failed."""
    best: Committed | None = None
    best_is_remote: bool = False
    """It has yet to be fetched or verified, which happens once a rank `wants` it."""
    hold_at: int | None = None
    """A step to wait at, so that a drill strikes at the same step every time."""
    best_metric: str | None = None
    """The metric of `checkpoint.best`. Empty if the job has none; `None` from an older sidecar."""
    best_mode: str = "min"
    findings_heard: dict[str, int] | None = None
    """The `findings` of each rank that has any, by rank. `None` from an older sidecar."""
    results_from: int = 0
    """The sidecar has the results of all saves with a lower ordinal, and asks for the next ones."""
    origin: str | None = None
    """Opaque text for the files of `done_files`. With `None`, ranks write none."""
    keep: int = 1
    pinned_steps: tuple[int, ...] = ()
    ranks_per_worker: int = 1


@dataclass(frozen=True)
class Exit:
    rank: int
    code: int
    """Negative for a signal."""
    time: float
    log: str = ""
    ordered: bool = False
    """The launcher killed it."""
    out_of_memory: bool = False


@dataclass(frozen=True)
class LauncherStatus:
    port: int
    """A free port that no earlier attempt has used, for the next rendezvous."""
    token: str = ""
    """The last attempt that it has heard of."""
    running: bool = False
    exits: tuple[Exit, ...] = ()
    terminating: bool = False
    signalled: bool = False
    """It has passed a notice on as a signal, so an exit code of 0 does not mean success."""
    heard: int = 0
    """The highest `version` of its orders, once it has to speak for ranks that have exited."""
    warming: bool = False
    """It is still importing `spec.preload`."""
    cold: str | None = None
    """Why ranks start cold in spite of `spec.preload`."""


@dataclass(frozen=True)
class Launch:
    attempt: int
    worker: int
    workers: int
    ranks_per_worker: int
    per_worker: bool
    master_address: str
    master_port: int
    directory: str | None = None


@dataclass(frozen=True)
class LauncherOrders:
    token: str = ""
    launch: Launch | None = None
    """What should run. `None`: nothing, so end whatever does."""
    signal: str | None = None
    """A signal for ranks that have not joined, and so cannot be told in any other way."""
    linger_seconds: float = 0.0
    """How long ranks may take to exit by themselves before they are killed."""
    dump_stacks: bool = False
    exit_code: int | None = None
    """Nothing more is wanted of this worker."""
    version: int = 0
    """As in `RankOrders`."""


def recording_ranks(world_size: int) -> list[int]:
    """Return the ranks that record steps: all of a small job, and a few spread over a large one.

    The first and the last are among them, since they read the data in a pipeline.
    """
    count = min(world_size, MAX_RECORDING_RANKS)
    return [number * (world_size - 1) // max(count - 1, 1) for number in range(count)]


def printable(text: str) -> str:
    """Fit for a message: bounded, and free of the lone surrogates that file names can bring."""
    return text[:MAX_TEXT_LENGTH].encode(errors="replace").decode()
