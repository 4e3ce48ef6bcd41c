"""The duties of every worker of a job in object storage: to upload, to fetch, and to make room."""

from dataclasses import replace

from laststep.naming import checkpoint_name
from laststep.protocol import MAX_TEXT_LENGTH, Save
from laststep_sidecar.context import Context
from laststep_sidecar.storage.files import Stage
from laststep_sidecar.storage.manifest import step_of
from laststep_sidecar.storage.repository import Damage
from laststep_store.records import Attempt, Ledger, in_object_storage

# How many saves the ranks may have begun beyond those that the sidecar has heard of.
UNHEARD_SAVES = 1000


class Shipping:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._cleared: object = None

    def _scope(self) -> tuple[Attempt, Ledger, Stage] | None:
        context = self._context
        attempt, ledger = context.worker.active, context.records.ledger
        if not (attempt and ledger and attempt.policy.path):
            return None
        if not in_object_storage(attempt.policy.path):
            return None
        stage = context.open_repository(attempt.policy.path).stage
        return (attempt, ledger, stage) if stage else None

    async def upload(self) -> None:
        """A result is published only after this, so a commit follows the upload."""
        context, worker = self._context, self._context.worker
        if not (scope := self._scope()) or not (result := worker.next_to_upload()):
            return
        attempt, _, stage = scope
        name, began = checkpoint_name(attempt.token, result.save), context.clock.monotonic()
        try:
            files = () if result.error else await stage.upload(name, result.files)
            seconds = result.seconds + context.clock.monotonic() - began
            result = replace(result, files=files, seconds=seconds)
        except (OSError, Damage) as error:  # passing errors have been tried again already
            text = f"worker {worker.identity.worker}: the upload: {error}"
            result = replace(result, files=(), error=text[:MAX_TEXT_LENGTH])
        if worker.is_in(attempt):
            worker.uploaded = result

    async def fetch_best(self) -> None:
        """Only once a rank has asked for `job.best`."""
        context, worker = self._context, self._context.worker
        if not (scope := self._scope()):
            return
        attempt, ledger, stage = scope
        best = ledger.best
        if best is None or worker.staged_best == best.name:
            return
        if attempt.policy.path and any(rank.wants == best.name for rank in worker.ranks.values()):
            try:
                files = await context.open_repository(attempt.policy.path).uploaded(best.name)
                await stage.fetch(best.name, files)
            except Damage as damage:
                raise OSError(f"cannot fetch the best checkpoint: {damage}") from None
            if worker.is_in(attempt):
                worker.staged_best = best.name

    async def make_room(self) -> None:
        """The newest stays, which spares a survivor from fetching what it wrote itself."""
        if not (scope := self._scope()):
            return
        attempt, ledger, stage = scope
        state = (ledger.token, ledger.ready, ledger.settled)
        worker = self._context.worker
        if (
            state == self._cleared
            or not ledger.ready
            or len(worker.ranks) < attempt.ranks_per_worker
        ):
            return
        kept = [checkpoint_name(attempt.token, o.save) for o in ledger.outcomes if o.kept]
        newest = kept[-1] if kept else ledger.resume.name if ledger.resume else None
        wanted = {newest, ledger.best.name if ledger.best else None}
        await stage.clear(lambda name: name not in wanted and not self._is_to_come(name, ledger))
        self._cleared = state

    def _is_to_come(self, name: str, ledger: Ledger) -> bool:
        """Whether it is a save of this attempt, or of a later one, that is not settled yet."""
        worker = self._context.worker
        if worker.attempt is None or worker.attempt.token != ledger.token:
            return True
        step = step_of(name)
        begun = max((rank.saves_begun for rank in worker.ranks.values()), default=0)
        ordinals = range(ledger.settled, max(begun, ledger.settled) + UNHEARD_SAVES)
        return any(name == checkpoint_name(ledger.token, Save(n, step, "manual")) for n in ordinals)
