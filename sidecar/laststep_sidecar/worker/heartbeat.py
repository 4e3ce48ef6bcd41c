"""Keeps this worker's lease alive in the store, and publishes its report there."""

from dataclasses import replace

from laststep_sidecar.context import Context
from laststep_sidecar.stopwatch import Stopwatch
from laststep_sidecar.worker.report import build_report, without_progress
from laststep_store.kv.interface import MAX_VALUE_BYTES
from laststep_store.schema import keys, record_cache
from laststep_store.schema.records import LEASE_SECONDS, Report

RENEW_SECONDS = LEASE_SECONDS / 4
# Even an unchanged report is written this often, since an older write that timed out can still land
# on top of it.
REPEAT_SECONDS = 15.0
# For each progress report of the coordinator's, the other workers write about this many in all.
PROGRESS_REPORTS_PER_JOB = 32
TOO_MANY_FILES = (
    "a checkpoint has too many files: their names must fit in 1 MiB for each worker; write fewer "
    "files, or give them shorter names"
)


class Heartbeat:
    """Provides the tasks that tell the coordinator and the operator how this worker is doing."""

    def __init__(self, context: Context, progress_seconds: float) -> None:
        self._context, self._progress_seconds = context, progress_seconds
        self._lease: int | None = None
        self._key_is_written = False
        """Whether the `alive/` key is known to be attached to the present lease."""
        self._published: Report | None = None
        """The last report that the store is known to have accepted."""
        self._renewed = self._reported = 0.0
        self._generation = self._clean_generation = 0
        self._activity = Stopwatch()

    def mark_dirty(self) -> None:
        """Forces the next report to be written, because the store may have lost the last one."""
        self._generation += 1

    async def keep_alive(self) -> None:
        """Renews the lease on this worker's `alive/` key, or takes a new lease if it has lapsed."""
        context = self._context
        now = context.clock.monotonic()
        if self._key_is_written and now - self._renewed < RENEW_SECONDS:
            return
        if self._lease is None or not await context.store.renew(self._lease):
            self._lease, self._key_is_written = None, False
            self._lease = await context.store.grant(LEASE_SECONDS)
        # A write that timed out can still land, after a later one. So a retry keeps the lease, or
        # that write would attach the key to a lease that nobody renews.
        if not self._key_is_written:
            name = keys.ALIVE + context.worker.identity.pod_uid
            write = context.records.transaction().put(name, b"1", self._lease)
            if await write.commit(context.store):
                self._key_is_written = True
                self.mark_dirty()
        self._renewed = now

    async def report(self) -> None:
        """Writes this worker's report to the store, if it is due."""
        context, worker = self._context, self._context.worker
        now, generation = context.clock.monotonic(), self._generation
        report = build_report(worker, now)
        if generation == self._clean_generation and not self._is_due(report, now):
            return
        self.mark_dirty()  # until the write is known to have landed
        name = keys.REPORTS + worker.identity.pod_uid
        await context.records.transaction().put(name, _bounded(report)).commit(context.store)
        self._published, self._reported, self._clean_generation = report, now, generation + 1
        worker.report_stored(report)

    def _is_due(self, report: Report, now: float) -> bool:
        """Returns whether to write a report now. One that shows only progress can wait a while."""
        published, age = self._published, now - self._reported
        if published is None or age >= REPEAT_SECONDS:
            return True
        lasted = self._activity.read((report.activities, report.waiting), now)
        if report == published:
            return False
        # The watchdog needs to know of an activity that lasts, and of progress within a long step.
        moved_on = (report.activities, report.waiting) != (published.activities, published.waiting)
        watched = report.stalled or (moved_on and lasted >= self._progress_seconds)
        soon = age >= self._progress_seconds * (1 if watched else self._interval_factor())
        return soon or without_progress(report) != without_progress(published)

    def _interval_factor(self) -> float:
        """Returns the factor by which this worker lengthens the time between its progress reports.

        It is 1 on the coordinator, and grows with the job's size on other workers, to spare etcd.
        All ranks step together, so the coordinator's reports show the whole job's progress.
        """
        worker = self._context.worker
        if worker.attempt is None or worker.node_rank == 0:
            return 1
        return max(1, len(worker.attempt.members) / PROGRESS_REPORTS_PER_JOB)


def _bounded(report: Report) -> bytes:
    """Encodes a worker's report as JSON, and shrinks it if it is too large for one value in etcd.

    The smaller report drops the lists of files, and says that its saves failed for having too many.
    """
    data = record_cache.encode(report)
    if len(data) <= MAX_VALUE_BYTES:
        return data
    trimmed = replace(
        report,
        results=tuple(replace(result, files=(), error=TOO_MANY_FILES) for result in report.results),
        findings=None,
        storage_error=TOO_MANY_FILES,
    )
    return record_cache.encode(trimmed)
