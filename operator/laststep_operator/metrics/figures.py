"""Gathers the values from which one job's metrics are computed at one scrape."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from laststep_common.protocol.merging import merge_measures
from laststep_common.protocol.messages import Measures
from laststep_operator.api.spec import TrainingJobSpec
from laststep_operator.api.status import (
    CheckpointStatus,
    MemoryStatus,
    ProtectedCheckpoint,
    TrainingJobStatus,
)
from laststep_operator.api.status.cost import Bill, NodeUsage
from laststep_operator.plan.status.conditions import PROTECTED, notice_needed
from laststep_store.schema.keys import JobKey
from laststep_store.schema.record_cache import RecordCache
from laststep_store.schema.records import (
    Histogram,
    Policy,
    Report,
    SaveMetrics,
    slowest_step_seconds,
)


@dataclass(frozen=True)
class JobFigures:
    """A snapshot of one job's status and records, from which its metrics are read.

    It is immutable, so the event loop can go on while a scrape is rendered.
    """

    key: JobKey
    status: TrainingJobStatus
    now: float
    saves: bool = False
    """Whether the job keeps checkpoints, and its save metrics have been read from the store."""
    save_metrics: SaveMetrics = field(default_factory=SaveMetrics)
    round_latency: Histogram | None = None
    last_commit_size: int | None = None
    policy: Policy | None = None
    """The save policy of the running attempt, if there is one."""
    reports: Sequence[Report] = ()
    """The sidecars' reports for the running attempt, if there is one."""
    last_finite_step: int | None = None
    """The step of the newest checkpoint that has no NaN or infinite values."""

    @classmethod
    def gather(
        cls,
        key: JobKey,
        uid: str,
        spec: TrainingJobSpec | None,
        status: TrainingJobStatus,
        records: RecordCache,
        now: float,
    ) -> Self:
        """Collects the values for one job's metrics from its status and its records in the store.

        The records are left out if they have not been read yet, or belong to a deleted job of the
        same name.
        """
        attempt, rounds = records.attempt, records.latest_rounds
        unread = not (records.connected or records.raw)
        # Prometheus would take zeros for a reset of the counters, and the counters of a deleted job
        # of the same name are not this job's.
        if unread or (attempt and attempt.job_uid != uid):
            return cls(key, status, now)
        running = attempt if status.phase == "Running" else None
        last = status.last_checkpoint
        commit = records.commits.get(last.directory.rpartition("/")[2]) if last else None
        return cls(
            key,
            status,
            now,
            bool(records.save_metrics.save_seconds or (spec and spec.checkpoint)),
            records.save_metrics,
            rounds.latency if rounds else Histogram(),
            commit.size if commit else None,
            running.policy if running else None,
            records.member_reports() if running else (),
            next((each.step for each in records.history() if each.not_finite is None), None),
        )

    @cached_property
    def begun(self) -> bool:
        """Whether the job's pods have ever been scheduled. Most metrics are exported only then."""
        status, goodput = self.status, self.status.goodput
        starting = goodput is not None and goodput.current == "starting"
        return bool(status.attempts or status.history or starting or self.save_metrics.save_seconds)

    @cached_property
    def measures(self) -> Measures:
        """Returns the timings and other measures of all the running attempt's workers, merged."""
        return merge_measures([report.measures for report in self.reports])

    @cached_property
    def node_usage(self) -> list[NodeUsage]:
        """Returns the job's time and cost on each kind of node so far."""
        return self.status.cost.at(self.now) if self.status.cost else []

    @cached_property
    def bill(self) -> Bill:
        """Returns the sums of the job's costs, which are unknown until it has held a node."""
        return Bill.of(self.node_usage) if self.node_usage else Bill(None, None)

    @cached_property
    def step_seconds(self) -> float | None:
        """Returns the duration of a step on the slowest worker, if any worker has reported it."""
        return slowest_step_seconds(self.reports)

    @property
    def save_interval_seconds(self) -> float | None:
        """Returns the seconds between periodic saves, or `None` if there are none.

        That is the shorter of the intervals that `checkpoint.every` and `everySteps` give.
        """
        if (policy := self.policy) is None:
            return None
        by_steps = (policy.every_steps or 0) * (self.step_seconds or 0)
        return min(filter(None, [policy.every_seconds, by_steps]), default=None)

    @property
    def notice_needed_seconds(self) -> float | None:
        """Returns the notice that the job needs, on the path that its save would take."""
        if not self.step_seconds:
            return None
        metrics = self.save_metrics
        seconds = metrics.last_protect_seconds if self.status.holds(PROTECTED) else None
        if seconds is None:
            seconds = metrics.last_save_seconds
        return notice_needed(self.step_seconds, seconds, metrics)

    @property
    def memory(self) -> MemoryStatus | None:
        """Returns the smallest memory budget of the workers, while the job is running."""
        return self.status.memory if self.status.phase == "Running" else None

    def seconds_since(self, last: CheckpointStatus | ProtectedCheckpoint | None) -> float | None:
        """Returns how long the running attempt has trained since its start or since `last`."""
        status = self.status
        booked = status.goodput.booked if status.goodput else None
        activities = {activity for report in self.reports for activity in report.activities}
        if booked is None or activities == {"done"}:
            return None
        saved = last.timestamp if last else booked.since
        return max(self.now - max(saved, booked.since).timestamp(), 0.0)

    @property
    def wait_seconds(self) -> float | None:
        """Returns for how long a Pending or Restarting job has been without a running attempt."""
        status = self.status
        if status.phase not in ("Pending", "Restarting") or status.start_time is None:
            return None
        since = max([status.start_time, *(end.time for end in status.history[-1:])])
        return max(self.now - since.timestamp(), 0.0)
