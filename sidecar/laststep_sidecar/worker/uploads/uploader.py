"""Uploads a worker's saves to a bucket, downloads the best checkpoint, and frees the local disk.

A worker uploads without waiting for the other workers, and even while the store is down. `queue.py`
decides which saves are uploaded, and `rescue.py` handles those that no coordinator can commit.
"""

import contextlib
import logging
from dataclasses import replace

from laststep_common.formats import done_files
from laststep_common.protocol.messages import MAX_TEXT_LENGTH, SaveResult
from laststep_sidecar.context import Context, Task
from laststep_sidecar.stopwatch import Stopwatch
from laststep_sidecar.storage import uncommitted
from laststep_sidecar.storage.backends.interface import Staging, Unstorable
from laststep_sidecar.storage.repository import Damage
from laststep_sidecar.worker.uploads.queue import UploadQueue
from laststep_sidecar.worker.uploads.rescue import SaveRescuer, storage_of
from laststep_store.schema import keys

log = logging.getLogger(__name__)

# The pauses between two probes of the bucket: in an outage, during an upload, and otherwise.
OUTAGE_PROBE_SECONDS = 1.0
UPLOAD_PROBE_SECONDS = 5.0
IDLE_PROBE_SECONDS = 10.0


class Uploader:
    """Provides the tasks that move a worker's saves between its staging directory and a bucket.

    The tasks do nothing in a job that saves to a volume.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._cleared: object = None
        """The state of the queue for which the staging directory was last cleared."""
        self._under_way: tuple[UploadQueue, Staging] | None = None
        self._since_contact = Stopwatch()
        self._contacts = 0
        """How many uploads and probes have ended. Each shows whether the bucket works."""
        self._last_outage = float("-inf")
        rescuer = SaveRescuer(context)
        self.tasks: dict[str, Task] = {
            "queue": self.review,
            "upload": self.upload,
            "probe": self.probe,
            "advice": self.publish_advice,
            "fetch": self.fetch_best,
            "staging": self.clear_staging,
            "rescue": rescuer.finish_earlier_attempt,
            "prune": rescuer.prune,
        }

    @property
    def _queue(self) -> UploadQueue | None:
        """Returns the previous attempt's upload queue if it is still kept, or else this one's."""
        worker = self._context.worker
        return worker.previous_queue or worker.queue

    async def review(self) -> None:
        """Queues new saves, gives up superseded ones, and cancels an upload that is not wanted."""
        self._review()
        if self._under_way:
            queue, staging = self._under_way
            if queue.running is None or queue is not self._queue:
                staging.cancel_upload()

    def _review(self) -> None:
        context, worker = self._context, self._context.worker
        now, rounds = context.clock.monotonic(), context.records.rounds
        if queue := self._queue:
            queue.forget_settled(now)
            if queue is worker.queue:
                queue.observe_results(worker.merged_results()[0], now)
            queue.update_advice()
            queue.review(rounds.decisions if rounds else (), now)

    async def upload(self) -> None:
        """Uploads the next waiting save to the bucket, and records the result in the queue.

        The coordinator hears of a save only through that result, so it never commits one too early.
        """
        self._review()
        if not (queue := self._queue) or not (result := queue.next_to_upload()):
            return
        _, staging = storage_of(self._context, queue)
        began = self._context.clock.monotonic()
        queue.upload_started(result)
        self._under_way = queue, staging
        try:
            uploaded = await self._send(queue, result, began)
        except (OSError, Damage) as error:  # passing errors have been tried again already
            if queue.running and queue is self._queue:  # or else it was cancelled
                await self._handle_failure(queue, result, error, began)
        else:
            if result.save.ordinal in queue.waiting:
                queue.finish(uploaded)
            self._contacts += 1
        finally:
            queue.upload_stopped()
            self._under_way = None

    async def _send(self, queue: UploadQueue, result: SaveResult, began: float) -> SaveResult:
        """Uploads this worker's files of a save, and returns `result` with their checksums added.

        It then writes the worker's done file to the bucket, with which a later attempt can commit
        the save. `began` is when the upload started, on the monotonic clock.
        """
        repository, staging = storage_of(self._context, queue)
        name, ranks = queue.name_of(result), queue.ranks_at(queue.node_rank)
        world_size = queue.attempt.world_size
        try:
            files = await staging.upload(name, result.files)
        except FileNotFoundError:
            # Before a restart, this sidecar may have uploaded it and deleted its own copy.
            file = done_files.file_name(
                ranks, world_size, "not-finite" if result.not_finite else "done"
            )
            with contextlib.suppress(ValueError):
                return (await uncommitted.read_done(repository, name, file)).result
            raise
        # Intervals and deadlines are planned by this time, so an outage does not count.
        seconds = self._context.clock.monotonic() - max(began, self._last_outage)
        result = replace(result, files=files, seconds=result.seconds + seconds)
        if origin := queue.checkpoint_state.origin:
            try:
                entry = done_files.entry(name, origin, result, ranks, world_size)
                await repository.files.write(*entry)
            except OSError as error:
                log.warning("only this attempt can commit %s: %s", name, error)
        return result

    async def _handle_failure(
        self, queue: UploadQueue, result: SaveResult, error: Exception, began: float
    ) -> None:
        """Fails a save whose upload has failed, unless the bucket is down: then the save waits."""
        is_gone = isinstance(error, FileNotFoundError)
        is_local = is_gone or isinstance(error, Unstorable)
        if not is_local and self._last_outage < began:
            await self._probe(queue, write=True)
        if result.save.ordinal not in queue.waiting:
            return
        begun = max((rank.saves_begun for rank in self._context.worker.ranks.values()), default=0)
        if is_gone and begun > result.save.ordinal + 1 and not queue.is_irreplaceable(result):
            queue.give_up(result)
        elif is_local or self._last_outage < began:
            queue.fail(replace(result, permanent=isinstance(error, Unstorable)), error)
        else:
            log.warning("%s; the save of step %d waits for the bucket", error, result.save.step)

    async def probe(self) -> None:
        """Probes the bucket, to notice within seconds when an outage begins and when it ends.

        Between saves, only the coordinator probes.
        """
        if not (queue := self._queue):
            return
        state = (queue, bool(queue.waiting), self._contacts)
        silence = self._since_contact.read(state, self._context.clock.monotonic())
        watches = queue.node_rank == 0 and queue.attempt.stage == "running"
        if queue.outage or queue.waiting:
            if silence >= (OUTAGE_PROBE_SECONDS if queue.outage else UPLOAD_PROBE_SECONDS):
                await self._probe(queue, write=True)
        elif watches and silence >= IDLE_PROBE_SECONDS:
            await self._probe(queue, write=False)

    async def _probe(self, queue: UploadQueue, *, write: bool) -> None:
        """Tests the bucket with a tiny request, and notes in `queue.outage` if it is down."""
        was_down = queue.outage is not None
        try:
            await storage_of(self._context, queue)[1].probe(write)
        except OSError as error:
            if not queue.outage:  # the first cause stays, since each new text would be a write
                log.warning("%s; saves wait until the bucket is back", error)
                queue.set_outage(str(error)[:MAX_TEXT_LENGTH])
        else:
            if was_down:
                log.info("the bucket is back")
                queue.set_outage(None)
        if was_down or queue.outage:
            self._last_outage = self._context.clock.monotonic()
        self._contacts += 1

    async def publish_advice(self) -> None:
        """Writes to the store which uncommitted saves may become the best checkpoint.

        Only the coordinator does this. The other workers then know which uploads they must not
        skip.
        """
        context, queue = self._context, self._context.worker.queue
        if not (queue and queue.node_rank == 0 and context.worker.active):
            return
        advice, several = queue.advice, queue.next_ordinal > queue.checkpoint_state.settled + 1
        if several and advice.compared and advice != context.records.upload_advice:
            transaction = context.records.transaction(advice.token).swap(keys.UPLOADS, advice)
            await transaction.commit(context.store)

    async def fetch_best(self) -> None:
        """Downloads the best checkpoint into the staging directory, once a rank uses `job.best`."""
        worker = self._context.worker
        if not (queue := worker.queue) or not worker.active:
            return
        best = queue.checkpoint_state.best
        if best is None or worker.staged_best == best.name:
            return
        if any(rank.wants == best.name for rank in worker.ranks.values()):
            repository, staging = storage_of(self._context, queue)
            try:
                await staging.fetch(best.name, await repository.uploaded(best.name))
            except Damage as damage:
                raise OSError(f"cannot fetch the best checkpoint: {damage}") from None
            worker.best_fetched(queue.attempt, best.name)

    async def clear_staging(self) -> None:
        """Deletes the saves in the staging directory that no upload and no rank still needs."""
        worker = self._context.worker
        if not (queue := worker.queue):
            return
        if queue.old_folders is None and self._is_before_first_save(queue):
            names = await storage_of(self._context, queue)[1].checkpoints()
            if self._is_before_first_save(queue):
                queue.old_folders_listed(names)
        if not queue.checkpoint_state.ready or len(worker.ranks) < queue.attempt.ranks_per_worker:
            return
        state = (queue, queue.checkpoint_state.settled, queue.waiting, queue.finished)
        if state != self._cleared:
            _, staging = storage_of(self._context, queue)
            await staging.clear(lambda name: worker.queue is queue and queue.may_delete(name))
            self._cleared = state

    def _is_before_first_save(self, queue: UploadQueue) -> bool:
        """Returns whether it is certain that no rank has saved yet in the queue's attempt.

        That is so while the start barrier is closed. A restarted sidecar trusts the store about
        this only once it has its launcher's status, which reveals a store that was wiped or
        restored.
        """
        worker, rounds = self._context.worker, self._context.records.rounds
        if not (worker.queue is queue and worker.active and worker.launcher):
            return False
        return rounds is None or rounds.gate == "closed"
