"""Deletes the uploaded saves that pile up uncommitted while the store is down."""

from dataclasses import replace

from laststep_common.formats import done_files
from laststep_sidecar.context import Context
from laststep_sidecar.stopwatch import Stopwatch
from laststep_sidecar.storage import uncommitted
from laststep_sidecar.worker.uploads import superseding

PRUNE_SECONDS = 5.0


class Pruner:
    """Provides the task that deletes uncommitted saves which newer ones replace."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._unpruned = Stopwatch()
        self._prunings = 0
        self._whole: dict[str, done_files.Status] = {}
        """The statuses, by name, of the uncommitted saves that all workers have uploaded."""

    async def prune(self) -> None:
        """Deletes old uncommitted saves from the storage, when commits have stopped for a while.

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
        repository = context.storage()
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
            # A sidecar that is down uploads only its newest save when it is back. But a peer can
            # upload its shard of the protected save, which only a whole save replaces.
            protected = queue.checkpoint_state.protected
            is_held = name in self._whole or (protected and protected.name == name)
            rivals = uploaded if is_short and not is_held else whole
            own = next((each for each in whole if each.save == result.save), result)
            is_replaced = sum(superseding.replaces(rival, own) for rival in rivals) >= keep
            may_go = is_replaced and not queue.is_irreplaceable(result)
            if may_go and await uncommitted.supersede(repository, name):
                queue.give_up(result)
