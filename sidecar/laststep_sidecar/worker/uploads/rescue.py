"""Handles the saves that go to a bucket while no coordinator can commit them.

When an attempt ends, its surviving workers finish their uploads, because the next attempt can
commit a save that every worker has uploaded. And while the store is down, uploaded saves pile up
uncommitted, so the coordinator deletes those that newer ones replace.
"""

import contextlib
import logging
from dataclasses import replace

from laststep_common.formats import done_files
from laststep_sidecar import results
from laststep_sidecar.context import Context
from laststep_sidecar.stopwatch import Stopwatch
from laststep_sidecar.storage import uncommitted
from laststep_sidecar.storage.backends.interface import Staging
from laststep_sidecar.storage.repository import Repository
from laststep_sidecar.worker import validation
from laststep_sidecar.worker.uploads import superseding
from laststep_sidecar.worker.uploads.queue import UploadQueue

log = logging.getLogger(__name__)

# A bucket that can be read but not written must not keep the next attempt from starting for ever.
OUTAGE_PATIENCE_SECONDS = 1800.0
PRUNE_SECONDS = 5.0


def storage_of(context: Context, queue: UploadQueue) -> tuple[Repository, Staging]:
    """Returns the bucket that a queue's saves go to, and this worker's staging directory for it."""
    assert queue.attempt.policy.path
    repository = context.open_repository(queue.attempt.policy.path)
    assert repository.staging
    return repository, repository.staging


class SaveRescuer:
    """Provides the tasks that finish an ended attempt's uploads, and delete surplus saves."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reconciled_for = ""
        """The token of the last attempt that has checked which earlier saves can be completed."""
        self._outage, self._unpruned = Stopwatch(), Stopwatch()
        self._prunings = 0
        self._whole: dict[str, done_files.Status] = {}
        """The statuses, by name, of the uncommitted saves that all workers have uploaded."""

    async def finish_earlier_attempt(self) -> None:
        """Keeps the previous attempt's saves uploading, so that the new attempt can commit them.

        It first adds to that attempt's queue any saves that the ranks did not report, and removes
        those that lack a lost worker's files. It drops the queue when that is empty, or when the
        bucket has been down for too long.
        """
        worker = self._context.worker
        if not ((queue := worker.previous_queue) and (attempt := worker.attempt)):
            return
        state = (queue, bool(queue.outage))
        lasted = self._outage.read(state, self._context.clock.monotonic())
        if queue.outage and lasted > OUTAGE_PATIENCE_SECONDS:
            log.warning(
                "gave up the earlier attempt's last save, as the bucket is down: %s", queue.outage
            )
            worker.drop_previous_queue()
        elif self._reconciled_for != attempt.token:
            await self._find_unreported(queue)
            await self._drop_incomplete(queue, survivors=attempt.members)
            self._reconciled_for = attempt.token
            queue.mark_reconciled()
        elif not queue.waiting:
            worker.drop_previous_queue()

    async def _find_unreported(self, queue: UploadQueue) -> None:
        """Queues the finished saves in the staging directory that the ranks never reported.

        The ranks may have written those while this sidecar was down, or just before they exited.
        """
        _, staging = storage_of(self._context, queue)
        found = []
        for name, parts in (await staging.finished(queue.ranks_at(queue.node_rank))).items():
            with contextlib.suppress(ValueError, results.Conflict):
                for part in parts:
                    validation.check_result(part)
                if (result := results.merge(parts)) and queue.name_of(result) == name:
                    found.append(result)
        for result in sorted(found, key=lambda result: result.save.ordinal):
            if result.save.ordinal >= queue.next_ordinal:
                queue.add(result, self._context.clock.monotonic())

    async def _drop_incomplete(self, queue: UploadQueue, survivors: tuple[str, ...]) -> None:
        """Skips the upload of each save that lacks a lost worker's files, and so cannot be used.

        `survivors` holds the pod UIDs of the new attempt's members. Any other worker counts as
        lost.
        """
        repository, _ = storage_of(self._context, queue)
        gone = [at for at, uid in enumerate(queue.attempt.members) if uid not in survivors]
        for result in list(queue.waiting.values()) if gone else ():
            files = await uncommitted.done_names(repository, queue.name_of(result))
            if not all(_is_done(files, queue, node_rank) for node_rank in gone):
                queue.give_up(result)

    async def prune(self) -> None:
        """Deletes old uncommitted saves from the bucket, when commits have stopped for a while.

        Without this, they would pile up while the store is down. A save is deleted once
        `checkpoint.keep` newer ones replace it. Only the coordinator does this.
        """
        context, queue = self._context, self._context.worker.queue
        if not (queue and queue.node_rank == 0) or queue.outage:
            return
        uploaded, keep = queue.uploaded, queue.attempt.policy.keep
        state = (queue, queue.checkpoint_state.settled, self._prunings)
        if self._unpruned.read(state, context.clock.monotonic()) < PRUNE_SECONDS:
            return
        if len(uploaded) <= keep:
            return
        self._prunings += 1
        repository, _ = storage_of(context, queue)
        names = {queue.name_of(result): result for result in uploaded}
        self._whole = {
            name: status
            for name in names
            if (status := self._whole.get(name) or await uncommitted.status(repository, name))
            in done_files.WHOLE
        }
        # Another worker's part may hold NaN although this one's does not.
        whole = [
            result if self._whole[name] == "done" else replace(result, not_finite="a worker's part")
            for name, result in names.items()
            if name in self._whole
        ]
        records = context.records
        is_short = records.connected and not records.alive.issuperset(queue.attempt.members)
        for name, result in names.items():
            # A sidecar that is down uploads only its newest save when it is back.
            rivals = uploaded if is_short and name not in self._whole else whole
            own = next((each for each in whole if each.save == result.save), result)
            is_replaced = sum(superseding.replaces(rival, own) for rival in rivals) >= keep
            may_go = is_replaced and not queue.is_irreplaceable(result)
            if may_go and await uncommitted.supersede(repository, name):
                queue.give_up(result)


def _is_done(files: list[str], queue: UploadQueue, node_rank: int) -> bool:
    """Returns whether the worker at `node_rank` has uploaded its files of a save.

    `files` holds the names of the save's done files in the bucket.
    """
    ranks, world_size = queue.ranks_at(node_rank), queue.attempt.world_size
    return any(done_files.file_name(ranks, world_size, each) in files for each in done_files.WHOLE)
