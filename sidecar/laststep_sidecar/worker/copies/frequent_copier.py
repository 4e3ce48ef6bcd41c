"""Makes a shard of each frequent save that a pod's ranks write, and has a peer copy it."""

from laststep_common.formats.naming import frequent_name
from laststep_common.protocol.messages import MAX_TEXT_LENGTH, SaveResult
from laststep_sidecar import results
from laststep_sidecar.context import Context
from laststep_sidecar.storage.manifest import step_of
from laststep_sidecar.storage.shards import Shard
from laststep_sidecar.storage.tiers.interface import Sender
from laststep_sidecar.storage.tiers.local import LocalTier
from laststep_sidecar.worker.copies import placement
from laststep_sidecar.worker.uploads.queue import UploadQueue


class FrequentCopier:
    """Provides the task that protects frequent saves. It works while the store is down."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def copy(self) -> None:
        """Settles the ranks' latest frequent save, once each of them has written or skipped one.

        Each save is offered once, since the next one soon follows.
        """
        context, worker = self._context, self._context.worker
        progress, queue, memory = worker.frequent, worker.queue, context.tiers.memory
        parts = [status.result for status in worker.frequent_statuses if status.result]
        if not (queue and memory and len(parts) == len(queue.ranks)) or worker.is_over:
            return
        steps = [part.save.step for part in parts]
        # Until the search, a shard that an earlier sidecar has made would be taken for a failure.
        if min(steps) <= progress.settled_step or worker.is_listing:
            return
        began, step, token = context.clock.monotonic(), max(steps), queue.attempt.token
        try:
            try:
                shard = await self._seal(queue, memory, parts)
            finally:
                await memory.clear(
                    lambda name: (
                        step_of(name) <= step
                        and name == frequent_name(token, step_of(name))
                        and worker.queue is queue
                    )
                )
            if shard and await self._offer(shard, queue, memory):
                progress.copied(step, shard.result.seconds + context.clock.monotonic() - began)
            else:
                progress.given_up(step, None)
        except OSError as error:
            progress.given_up(step, str(error)[:MAX_TEXT_LENGTH])

    async def _seal(
        self, queue: UploadQueue, memory: LocalTier, parts: list[SaveResult]
    ) -> Shard | None:
        """Returns the shard of the ranks' save, or `None` if it was skipped for a passing reason.

        Raises `OSError` for any other reason.
        """
        worker = self._context.worker
        result = results.merge(parts) if len({part.save for part in parts}) == 1 else None
        # After a notice it would get no copy, and would push out a save that has one.
        if result is None or result.superseded or worker.has_leaving_member:
            return None
        if result.error or result.not_finite:
            raise OSError(result.error or f"{result.not_finite} holds NaN or infinity")
        draft = queue.draft_of(result, worker.identity.pod_uid)
        if held := worker.holdings.shards.get(draft.key):  # an earlier sidecar has made it
            return held.shard
        try:
            shard = await memory.seal(draft)
        except OSError as error:
            await memory.drop(draft.key)
            if isinstance(error, FileNotFoundError):  # a newer save has replaced it
                return None
            raise
        worker.holdings.add(shard, memory)
        return shard

    async def _offer(self, shard: Shard, queue: UploadQueue, memory: LocalTier) -> bool:
        """Has a peer copy a shard. Returns `False` if that has become pointless.

        Raises `OSError` if no peer takes it.
        """
        worker, attempt = self._context.worker, queue.attempt
        uid, members = worker.identity.pod_uid, set(attempt.members)

        def is_cancelled() -> bool:
            is_over = worker.is_over or worker.queue is not queue
            # A notice's save needs the network.
            return is_over or worker.has_leaving_member or shard.key not in worker.holdings.shards

        refusal = OSError("no other node has a pod of the job")
        for peer in placement.candidates(worker.peers, uid, members):
            if is_cancelled():
                break
            try:
                tier = self._context.tiers.connect(peer, Sender(uid, attempt.number))
                await tier.put(shard, memory, is_cancelled)
            except OSError as error:
                refusal = error
            else:
                worker.holdings.mark_copied(shard.key, peer.uid)
                return True
        if is_cancelled():
            return False
        raise refusal
