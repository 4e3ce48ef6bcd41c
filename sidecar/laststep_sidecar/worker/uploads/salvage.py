"""The duties for saves in object storage that the coordinator cannot commit.

The next attempt adopts a save that every worker has uploaded. So the survivors of an attempt finish
its last upload, and while the store is away worker 0 deletes the saves that none would adopt.
"""

import contextlib
import logging
from dataclasses import replace

from laststep_common.formats import done_files
from laststep_sidecar import results
from laststep_sidecar.context import Context
from laststep_sidecar.stopwatch import Stopwatch
from laststep_sidecar.storage import uncommitted
from laststep_sidecar.storage.backends.interface import Stage
from laststep_sidecar.storage.repository import Repository
from laststep_sidecar.worker import validation
from laststep_sidecar.worker.uploads import superseding
from laststep_sidecar.worker.uploads.queue import Backlog

log = logging.getLogger(__name__)

# A bucket that can be read but not written must not keep the next attempt from starting for ever.
OUTAGE_PATIENCE_SECONDS = 1800.0
PRUNE_SECONDS = 5.0


def storage_of(context: Context, backlog: Backlog) -> tuple[Repository, Stage]:
    """Return the bucket that a backlog's saves go to, and this worker's stage for it."""
    assert backlog.attempt.policy.path
    repository = context.open_repository(backlog.attempt.policy.path)
    assert repository.stage
    return repository, repository.stage


class Salvage:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._surveyed_for = ""
        self._outage, self._unpruned = Stopwatch(), Stopwatch()
        self._prunings = 0
        self._whole: dict[str, done_files.Status] = {}

    async def finish_earlier_attempt(self) -> None:
        """Keep `Worker.earlier_backlog` for as long as uploading from it can rescue a save."""
        worker = self._context.worker
        if not ((backlog := worker.earlier_backlog) and (attempt := worker.attempt)):
            return
        state = (backlog, bool(backlog.outage))
        lasted = self._outage.read(state, self._context.clock.monotonic())
        if backlog.outage and lasted > OUTAGE_PATIENCE_SECONDS:
            log.warning("gave up the earlier attempt's last save: %s", backlog.outage)
            worker.earlier_backlog = None
        elif self._surveyed_for != attempt.token:
            await self._find_unheard(backlog)
            await self._drop_incomplete(backlog, survivors=attempt.members)
            self._surveyed_for = attempt.token
            backlog.is_surveyed = True
            backlog.changes += 1
        elif not backlog.waiting:
            worker.earlier_backlog = None

    async def _find_unheard(self, backlog: Backlog) -> None:
        """Add the saves that the ranks staged while this sidecar was down, or as they exited."""
        _, stage = storage_of(self._context, backlog)
        found = []
        for name, parts in (await stage.finished(backlog.ranks_at(backlog.position))).items():
            with contextlib.suppress(ValueError, results.Conflict):
                for part in parts:
                    validation.check_result(part)
                if (result := results.merge(parts)) and backlog.name_of(result) == name:
                    found.append(result)
        for result in sorted(found, key=lambda result: result.save.ordinal):
            if result.save.ordinal >= backlog.heard:
                backlog.add(result, self._context.clock.monotonic())

    async def _drop_incomplete(self, backlog: Backlog, survivors: tuple[str, ...]) -> None:
        """Give up the saves that a worker which is gone had not uploaded."""
        repository, _ = storage_of(self._context, backlog)
        gone = [at for at, uid in enumerate(backlog.attempt.members) if uid not in survivors]
        for result in list(backlog.waiting.values()) if gone else ():
            files = await uncommitted.done_names(repository, backlog.name_of(result))
            if not all(_is_done(files, backlog, position) for position in gone):
                backlog.give_up(result)

    async def prune(self) -> None:
        """As worker 0, delete the uploaded saves that retention would, had they been committed."""
        context, backlog = self._context, self._context.worker.backlog
        if not (backlog and backlog.position == 0) or backlog.outage:
            return
        uploaded, keep = backlog.uploaded, backlog.attempt.policy.keep
        state = (backlog, backlog.checkpoint_state.settled, self._prunings)
        if self._unpruned.read(state, context.clock.monotonic()) < PRUNE_SECONDS:
            return
        if len(uploaded) <= keep:
            return
        self._prunings += 1
        repository, _ = storage_of(context, backlog)
        names = {backlog.name_of(result): result for result in uploaded}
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
        is_short = records.connected and not records.alive.issuperset(backlog.attempt.members)
        for name, result in names.items():
            # A sidecar that is down uploads only its newest save when it is back.
            rivals = uploaded if is_short and name not in self._whole else whole
            own = next((each for each in whole if each.save == result.save), result)
            is_replaced = sum(superseding.replaces(rival, own) for rival in rivals) >= keep
            may_go = is_replaced and not backlog.is_irreplaceable(result)
            if may_go and await uncommitted.supersede(repository, name):
                backlog.give_up(result)


def _is_done(files: list[str], backlog: Backlog, position: int) -> bool:
    ranks, world_size = backlog.ranks_at(position), backlog.attempt.world_size
    return any(done_files.file_name(ranks, world_size, each) in files for each in done_files.WHOLE)
