"""Defines every metric. Both /metrics and the manual's reference are made from these tables.

A job's values are read from its records and status at each scrape. So a save counts once however
many ranks and operators there have been, and a job's series disappear with the job.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from laststep_common.protocol.messages import REASONS, Timer
from laststep_operator.api.status.totals import NoticeOutcome, NoticeSource
from laststep_operator.metrics.figures import JobFigures
from laststep_operator.plan.status.divergence import FINITE
from laststep_store.schema.records import (
    ROUND_SECONDS_BUCKETS,
    SAVE_SECONDS_BUCKETS,
    Histogram,
    Stage,
)

Value = float | Histogram | Timer
Series = Mapping[tuple[str, ...], Value]
"""The values of one job's metric, keyed by the values of the metric's own labels."""

_NO_SAVES = Histogram()


@dataclass(frozen=True)
class Metric:
    """The name, the type, the help text and the labels of a Prometheus metric."""

    name: str
    kind: Literal["counter", "gauge", "histogram", "summary"]
    help: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class JobMetric(Metric):
    """A metric that has series for each job."""

    read: Callable[[JobFigures], Series | Value | None]
    """Returns the metric's value or series for a job, or `None` if the job has none."""
    of: Literal["every job", "begun jobs", "begun jobs that save"] = "begun jobs"
    """Which jobs have this metric. A job has begun once it has had nodes."""


def _histograms(tallied: Mapping[Any, Histogram], names: tuple[str, ...]) -> Series:
    return {(name,): tallied.get(name, _NO_SAVES) for name in names}


def _saving_fails(job: JobFigures) -> float | None:
    if job.status.phase != "Running":
        return None
    return any(each.type == "Saving" and each.status == "False" for each in job.status.conditions)


def _not_finite(job: JobFigures) -> float | None:
    finite = job.status.condition(FINITE)
    return None if finite is None else finite.status == "False"


def _last_finite_step(job: JobFigures) -> float | None:
    return job.last_finite_step if _not_finite(job) else None


def _last_commit(job: JobFigures) -> float | None:
    last = job.status.last_checkpoint
    return last.timestamp.timestamp() if last else None


def _last_protected(job: JobFigures) -> float | None:
    last = job.status.protected_checkpoint
    return last.timestamp.timestamp() if last else None


def _restores(job: JobFigures) -> Timer:
    goodput = job.status.goodput
    return Timer(job.status.totals.restores, goodput.restoring_seconds if goodput else 0.0)


def _notices(job: JobFigures) -> Series:
    counts = job.status.totals.notices
    return {
        (source, outcome): counts.get(source, {}).get(outcome, 0)
        for source in get_args(NoticeSource)
        for outcome in get_args(NoticeOutcome)
    }


def _spares(job: JobFigures) -> Series:
    spares = job.status.spares
    return {(state,): getattr(spares, state, 0) for state in ("wanted", "scheduled", "ready")}


def _frequent_interval(job: JobFigures) -> float | None:
    protection = job.status.loss_protection
    return None if protection is None else protection.every_steps or 0


def _goodput(job: JobFigures) -> Series:
    parts = job.status.goodput.at(job.now) if job.status.goodput else {}
    return {(part,): round(seconds, 3) for part, seconds in parts.items() if seconds or job.begun}


def _cost(job: JobFigures) -> Series | None:
    by_use = job.bill.by_use
    return None if by_use is None else {(use,): round(cost, 6) for use, cost in by_use.items()}


def _unpriced(job: JobFigures) -> Series:
    return {
        (each.type, each.capacity): round(sum(each.seconds.values()), 3)
        for each in job.node_usage
        if each.price is None or each.on_demand_price is None
    }


def _counted(name: str) -> Callable[[JobFigures], float | None]:
    """Returns a function that reads the field `name` of the `laststep.TrainState` of a job.

    The function returns `None` for zero, so a job that does not use the field has no such metric.
    """
    return lambda job: float(job.status.train_state.get(name, 0)) or None


def _straggler(job: JobFigures) -> Series | None:
    """Returns how much slower a running job's straggler is, as a ratio keyed by rank and node.

    A straggler is a rank for which the others keep waiting. Without one, the value is 0 and both
    labels are empty.
    """
    if job.status.phase != "Running":
        return None
    if (straggler := job.status.straggler) is None:
        return {("", ""): 0}
    return {(str(straggler.rank), straggler.node or ""): straggler.slower_percent / 100}


SAVES = (
    JobMetric(
        "laststep_checkpoint_save_duration_seconds",
        "histogram",
        "From a save's start on the slowest rank to its commit, counted once for the job.",
        ("reason",),
        SAVE_SECONDS_BUCKETS,
        read=lambda job: _histograms(job.save_metrics.save_seconds, REASONS),
        of="begun jobs that save",
    ),
    JobMetric(
        "laststep_checkpoint_save_stage_duration_seconds",
        "histogram",
        "The time of a save, in three stages that add up: stall, write and commit.",
        ("stage",),
        SAVE_SECONDS_BUCKETS,
        read=lambda job: _histograms(job.save_metrics.stage_seconds, get_args(Stage)),
        of="begun jobs that save",
    ),
    JobMetric(
        "laststep_checkpoint_saved_bytes_total",
        "counter",
        "The sizes of all committed checkpoints.",
        read=lambda job: job.save_metrics.saved_bytes,
        of="begun jobs that save",
    ),
    JobMetric(
        "laststep_checkpoint_size_bytes",
        "gauge",
        "The size of the last checkpoint.",
        read=lambda job: job.last_commit_size,
    ),
    JobMetric(
        "laststep_checkpoint_save_failures_total",
        "counter",
        "Saves that failed.",
        read=lambda job: job.save_metrics.failed_saves,
        of="begun jobs that save",
    ),
    JobMetric(
        "laststep_checkpoint_failing",
        "gauge",
        "1 if a running job's last save failed, or its storage or a sidecar is unreachable.",
        read=_saving_fails,
        of="begun jobs that save",
    ),
    JobMetric(
        "laststep_not_finite",
        "gauge",
        "1 while the newest checkpoint or the reported loss is not finite. Absent until then.",
        read=_not_finite,
    ),
    JobMetric(
        "laststep_checkpoint_last_finite_step",
        "gauge",
        "The step of the last finite checkpoint, while laststep_not_finite is 1.",
        read=_last_finite_step,
    ),
    JobMetric(
        "laststep_checkpoint_last_commit_timestamp_seconds",
        "gauge",
        "When the last checkpoint was committed. Subtract it from time() for its age.",
        read=_last_commit,
    ),
    JobMetric(
        "laststep_checkpoint_unsaved_seconds",
        "gauge",
        "For how long the running attempt has trained without a commit to the storage.",
        read=lambda job: job.seconds_since(job.status.last_checkpoint),
        of="begun jobs that save",
    ),
    JobMetric(
        "laststep_checkpoint_last_commit_step",
        "gauge",
        "The step of the newest durable checkpoint.",
        read=lambda job: last.step if (last := job.status.last_checkpoint) else None,
    ),
    JobMetric(
        "laststep_checkpoint_last_protected_step",
        "gauge",
        "The step of the newest checkpoint that is protected or durable.",
        read=lambda job: last.step if (last := job.status.protected_checkpoint) else None,
    ),
    JobMetric(
        "laststep_checkpoint_last_protected_timestamp_seconds",
        "gauge",
        "When the newest protected or durable checkpoint became so.",
        read=_last_protected,
    ),
    JobMetric(
        "laststep_checkpoint_unprotected_seconds",
        "gauge",
        "The training time since a protected or durable checkpoint. Frequent saves do not count.",
        read=lambda job: job.seconds_since(job.status.protected_checkpoint),
        of="begun jobs that save",
    ),
    JobMetric(
        "laststep_checkpoint_at_risk_steps",
        "gauge",
        "The steps that the loss of a node without a notice would cost a training job now.",
        read=lambda job: each.steps_at_risk if (each := job.status.loss_protection) else None,
    ),
    JobMetric(
        "laststep_checkpoint_frequent_interval_steps",
        "gauge",
        "The steps between frequent saves. 0 while only regular checkpoints protect the job.",
        read=_frequent_interval,
    ),
    JobMetric(
        "laststep_checkpoint_protect_duration_seconds",
        "gauge",
        "How long the last save took until it was protected. Absent if it was durable first.",
        read=lambda job: job.save_metrics.last_protect_seconds,
        of="begun jobs that save",
    ),
    JobMetric(
        "laststep_checkpoint_memory_budget_bytes",
        "gauge",
        "The memory that copies of checkpoints may take, on the worker that has the least.",
        read=lambda job: job.memory.budget_bytes if job.memory else None,
    ),
    JobMetric(
        "laststep_checkpoint_memory_limit_bytes",
        "gauge",
        "The memory limit of the trainer's container, on the worker with the smallest budget.",
        read=lambda job: job.memory.limit_bytes if job.memory else None,
    ),
    JobMetric(
        "laststep_checkpoint_interval_seconds",
        "gauge",
        "The time between routine saves, by checkpoint.every or everySteps.",
        read=lambda job: job.save_interval_seconds,
    ),
    JobMetric(
        "laststep_checkpoint_restore_duration_seconds",
        "summary",
        "Verifying and loading a checkpoint, counted once for each attempt that resumed.",
        read=_restores,
        of="begun jobs that save",
    ),
)

INTERRUPTIONS = (
    JobMetric(
        "laststep_notices_total",
        "counter",
        "Notices whose outcome is known. Notices that overlap in time count as one.",
        ("source", "outcome"),
        read=_notices,
    ),
    JobMetric(
        "laststep_notice_given_seconds",
        "gauge",
        "The shortest notice that the job's nodes and its grace period give.",
        read=lambda job: job.status.notice_seconds,
    ),
    JobMetric(
        "laststep_notice_needed_seconds",
        "gauge",
        "The notice that a running job needs to lose nothing: two steps and a save.",
        read=lambda job: job.notice_needed_seconds,
        of="begun jobs that save",
    ),
    JobMetric(
        "laststep_notice_margin_seconds",
        "gauge",
        "The last notice's time left once its save was protected or committed. Negative if late.",
        read=lambda job: job.status.totals.notice_margin_seconds,
    ),
    JobMetric(
        "laststep_round_duration_seconds",
        "histogram",
        "From opening a sync round to deciding the step at which all ranks save.",
        buckets=ROUND_SECONDS_BUCKETS,
        read=lambda job: job.round_latency,
    ),
    JobMetric(
        "laststep_rescued_work_seconds_total",
        "counter",
        "Training time that preemption saves kept: for each, the time since the save before it.",
        read=lambda job: job.save_metrics.rescued_seconds,
        of="begun jobs that save",
    ),
    JobMetric(
        "laststep_lost_steps_total",
        "counter",
        "Completed steps that no surviving checkpoint held when their attempt ended.",
        # Steps that may yet be recovered are counted later, since a counter must not fall.
        read=lambda job: job.status.totals.steps_lost - job.status.totals.steps_unconfirmed,
    ),
    JobMetric(
        "laststep_preemptions_total",
        "counter",
        "Attempts ended by a notice or a lost worker.",
        read=lambda job: job.status.preemptions,
    ),
    JobMetric(
        "laststep_spares",
        "gauge",
        "The spares that the job wants, that have a node, and that are ready to take over.",
        ("state",),
        read=_spares,
    ),
    JobMetric(
        "laststep_spare_promotions_total",
        "counter",
        "Spares that have taken a worker's place.",
        read=lambda job: job.status.totals.promotions,
    ),
    JobMetric(
        "laststep_spare_seconds_total",
        "counter",
        "The time for which spares have held nodes, added up over the spares.",
        read=lambda job: (job.status.goodput.spare_seconds or 0) if job.status.goodput else 0,
    ),
    JobMetric(
        "laststep_failures_total",
        "counter",
        "Attempts that failed.",
        read=lambda job: job.status.failures,
    ),
    JobMetric(
        "laststep_recent_failures",
        "gauge",
        "Failures since the last checkpoint that advanced the step.",
        read=lambda job: job.status.recent_failures,
    ),
    JobMetric(
        "laststep_hangs_total",
        "counter",
        "Attempts that the watchdog ended. Each is a failure too.",
        read=lambda job: job.status.totals.hangs,
    ),
)

PROGRESS = (
    JobMetric(
        "laststep_phase",
        "gauge",
        "1 for the phase that the job is in.",
        ("phase",),
        read=lambda job: {(job.status.phase,): 1},
        of="every job",
    ),
    JobMetric(
        "laststep_goodput_seconds",
        "gauge",
        "The job's life so far, with every second in exactly one part.",
        ("part",),
        read=_goodput,
        of="every job",
    ),
    JobMetric(
        "laststep_wait_seconds",
        "gauge",
        "For how long a job that should run has had no attempt.",
        read=lambda job: job.wait_seconds,
        of="every job",
    ),
    JobMetric(
        "laststep_step", "gauge", "The count of completed steps.", read=lambda job: job.status.step
    ),
    JobMetric(
        "laststep_step_duration_seconds",
        "gauge",
        "The time of a step, smoothed over the last few.",
        read=lambda job: job.step_seconds,
    ),
    JobMetric(
        "laststep_train_samples",
        "gauge",
        "TrainState.consumed_train_samples. It falls when steps are lost, so use deriv().",
        read=_counted("consumed_train_samples"),
    ),
    JobMetric(
        "laststep_train_floating_point_operations",
        "gauge",
        "TrainState.floating_point_operations_so_far. Its deriv() is the FLOP rate.",
        read=_counted("floating_point_operations_so_far"),
    ),
    JobMetric(
        "laststep_reported",
        "gauge",
        "What the script last gave job.report.",
        ("name",),
        read=lambda job: {(name,): value for name, value in job.status.metrics.items()},
    ),
    JobMetric(
        "laststep_section_duration_seconds",
        "summary",
        "Time in job.section on the slowest rank. It starts from zero with each attempt.",
        ("section",),
        read=lambda job: {(name[:128],): timer for name, timer in job.measures.sections.items()},
    ),
    JobMetric(
        "laststep_straggler_slowdown_ratio",
        "gauge",
        "How much longer than the others this rank works on a step. 0, without labels, if none.",
        ("rank", "node"),
        read=_straggler,
    ),
    JobMetric(
        "laststep_energy_joules_total",
        "counter",
        "What the job's GPUs have used while ranks ran. Absent without NVML.",
        read=lambda job: job.status.totals.joules,
    ),
)

# These are gauges for the same reason as the goodput: time can move from one use to another.
COST = (
    JobMetric(
        "laststep_cost",
        "gauge",
        "What the job's nodes have cost so far. Absent if one of them has no price.",
        ("use",),
        read=_cost,
        of="every job",
    ),
    JobMetric(
        "laststep_cost_on_demand",
        "gauge",
        "What the job would have cost on demand. Absent if one of its nodes has no such price.",
        read=lambda job: job.bill.on_demand,
        of="every job",
    ),
    JobMetric(
        "laststep_unpriced_node_seconds",
        "gauge",
        "The job's time on each kind of node that lacks its price or its on-demand price.",
        ("instance_type", "capacity"),
        read=_unpriced,
        of="every job",
    ),
)

OF_JOBS = (*SAVES, *INTERRUPTIONS, *PROGRESS, *COST)

LEADER = Metric("laststep_operator_leader", "gauge", "1 on the replica that holds the Lease.")
STORE_OVER_SHARE = Metric(
    "laststep_store_over_share",
    "gauge",
    "1 for a namespace that has exceeded its share of the store, and has no access to it.",
    ("tenant",),
)
STORE_CONNECTED = Metric("laststep_store_connected", "gauge", "1 if this replica reaches etcd.")
LOOP_LAG = Metric(
    "laststep_operator_loop_lag_seconds",
    "histogram",
    "How late the operator's event loop runs a timer.",
    buckets=(0.005, 0.025, 0.1, 0.25, 1, 2.5, 10),
)
OF_THE_OPERATOR = (LEADER, STORE_CONNECTED, STORE_OVER_SHARE, LOOP_LAG)
