"""A whole sidecar, less its event loop and its socket. `service` adds those."""

import functools
from collections.abc import Callable

from laststep_common.protocol.messages import (
    MAX_TEXT_LENGTH,
    STAGING_FOLDER,
    LauncherOrders,
    RankOrders,
)
from laststep_sidecar.context import Clock, Context, Task
from laststep_sidecar.coordinator.checkpoints.commit import Committer
from laststep_sidecar.coordinator.checkpoints.garbage_collection import GarbageCollector
from laststep_sidecar.coordinator.checkpoints.resume import Resumer
from laststep_sidecar.coordinator.sync import SyncCoordinator
from laststep_sidecar.storage.repository import Repository, Unusable
from laststep_sidecar.worker.heartbeat import Heartbeat
from laststep_sidecar.worker.state import Identity, Worker
from laststep_sidecar.worker.step_history import StepHistorySync
from laststep_sidecar.worker.uploads.uploader import Uploader
from laststep_sidecar.worker.verifier import Verifier
from laststep_store.kv.interface import Snapshot, Store, Update
from laststep_store.schema import keys
from laststep_store.schema.record_cache import RecordCache
from laststep_store.schema.records import in_object_storage

COORDINATOR = 0


class Sidecar:
    def __init__(
        self,
        job: keys.JobKey,
        identity: Identity,
        store: Store,
        clock: Clock,
        open_repository: Callable[[str], Repository],
        progress_seconds: float = 1.0,
        staging: str = STAGING_FOLDER,
    ) -> None:
        self._staging = staging
        self.worker = Worker(identity, RecordCache(job))
        self.context = Context(job, self.worker, store, clock, functools.cache(open_repository))
        self._heartbeat = Heartbeat(self.context, progress_seconds)
        self.tasks: dict[str, Task] = {
            "lease": self._heartbeat.keep_alive,
            "report": self._heartbeat.report,
            "verify": self._on_storage(Verifier(self.context).verify),
            "steps": StepHistorySync(self.context, progress_seconds).exchange,
        }
        uploader = Uploader(self.context)
        self.tasks |= {name: self._on_storage(task) for name, task in uploader.tasks.items()}
        sync = SyncCoordinator(self.context)
        coordinating = {
            "rounds": sync.run_rounds,
            "watchdog": sync.watch_for_hangs,
            "resume": self._on_storage(Resumer(self.context).choose_checkpoint),
            "commits": self._on_storage(Committer(self.context).settle),
            "garbage collection": self._on_storage(GarbageCollector(self.context).collect),
        }
        self.tasks |= {name: self._as_coordinator(task) for name, task in coordinating.items()}
        self._synced_prefix: str | None = None

    @property
    def watched(self) -> str:
        """Only the coordinator reads what every worker writes, so traffic is linear in workers."""
        return self.context.job.prefix + ("" if self.is_coordinator else keys.CONTROL)

    @property
    def is_coordinator(self) -> bool:
        """A round needs every rank anyway, so there is nothing to gain from an election."""
        return self.worker.node_rank == COORDINATOR

    def observe_store(self, update: Update) -> bool:
        """From a watch of `watched`. False: that has changed, so begin a new watch."""
        watched = self.watched
        self.worker.records.apply(update)
        self.worker.observe_records()
        if isinstance(update, Snapshot):
            self._heartbeat.mark_dirty()
        self._synced_prefix = watched
        return watched == self.watched

    def _as_coordinator(self, task: Task) -> Task:
        async def coordinating() -> None:
            # One that has just moved up knows no commits yet, and must not act as if none existed.
            if self.is_coordinator and self._synced_prefix == self.watched:
                await task()

        return coordinating

    def launcher_orders(self) -> LauncherOrders | None:
        return self.worker.launcher_orders(self._local_directory)

    def rank_orders(self, token: str) -> RankOrders | None:
        return self.worker.rank_orders(token, self._local_directory, self.context.clock.monotonic())

    def _local_directory(self, path: str) -> str:
        return self._staging if in_object_storage(path) else path

    def _on_storage(self, task: Task) -> Task:
        """Storage that fails is tried again, and meanwhile shows in the job's status."""

        async def reporting() -> None:
            try:
                await task()
            except (OSError, Unusable) as error:
                self.worker.storage_errors[task.__name__] = str(error)[:MAX_TEXT_LENGTH]
                # A coordinator of a later release may choose what this worker cannot read.
                if isinstance(error, Unusable):
                    raise OSError(str(error)) from None
                raise
            self.worker.storage_errors.pop(task.__name__, None)

        return reporting
