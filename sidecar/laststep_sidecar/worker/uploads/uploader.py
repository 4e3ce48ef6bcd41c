"""The duties of every worker of a job in object storage: to upload, to fetch, and to make room.

A worker uploads without waiting for the others, and without the store. `backlog` decides which
saves, and `salvage` has the duties for saves that no coordinator can commit.
"""

import contextlib
import logging
from dataclasses import replace

from laststep_common.formats import done_files
from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol.messages import MAX_TEXT_LENGTH, Save, SaveResult
from laststep_sidecar.context import Context, Task
from laststep_sidecar.stopwatch import Stopwatch
from laststep_sidecar.storage import uncommitted
from laststep_sidecar.storage.backends.interface import Stage, Unstorable
from laststep_sidecar.storage.manifest import step_of
from laststep_sidecar.storage.repository import Damage
from laststep_sidecar.worker.uploads.queue import Backlog
from laststep_sidecar.worker.uploads.salvage import Salvage, storage_of
from laststep_store.schema import keys

log = logging.getLogger(__name__)

# How many saves the ranks may have begun beyond those that the sidecar has heard of.
UNHEARD_SAVES = 1000
# The pauses between two probes of the bucket: in an outage, during an upload, and otherwise.
OUTAGE_PROBE_SECONDS = 1.0
UPLOAD_PROBE_SECONDS = 5.0
IDLE_PROBE_SECONDS = 10.0


class Uploader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._cleared: object = None
        self._under_way: tuple[Backlog, Stage] | None = None
        self._silence = Stopwatch()
        self._answers = 0
        """How many uploads and probes have ended, each of which tells how the bucket is."""
        self._last_outage = float("-inf")
        salvage = Salvage(context)
        self.tasks: dict[str, Task] = {
            "backlog": self.review,
            "upload": self.upload,
            "probe": self.probe,
            "advice": self.advise,
            "fetch": self.fetch_best,
            "stage": self.make_room,
            "salvage": salvage.finish_earlier_attempt,
            "prune": salvage.prune,
        }

    @property
    def _backlog(self) -> Backlog | None:
        """The one to upload from. An attempt makes no save until the earlier one's are done."""
        worker = self._context.worker
        return worker.earlier_backlog or worker.backlog

    async def review(self) -> None:
        """Take in new saves, give up superseded ones, and cancel an upload that is not wanted."""
        self._review()
        if self._under_way:
            backlog, stage = self._under_way
            if backlog.running is None or backlog is not self._backlog:
                stage.cancel_upload()

    def _review(self) -> None:
        context, worker = self._context, self._context.worker
        now, rounds = context.clock.monotonic(), context.records.rounds
        if backlog := self._backlog:
            backlog.forget_settled(now)
            if backlog is worker.backlog:
                backlog.hear_results(worker.merged_results()[0], now)
            backlog.compare()
            backlog.review(rounds.decisions if rounds else (), now)

    async def upload(self) -> None:
        """A result is published only after this, so a commit follows the upload."""
        self._review()
        if not (backlog := self._backlog) or not (result := backlog.next_to_upload()):
            return
        _, stage = storage_of(self._context, backlog)
        began = self._context.clock.monotonic()
        backlog.running, self._under_way = result, (backlog, stage)
        try:
            uploaded = await self._send(backlog, result, began)
        except (OSError, Damage) as error:  # passing errors have been tried again already
            if backlog.running and backlog is self._backlog:  # or else it was cancelled
                await self._handle_failure(backlog, result, error, began)
        else:
            if result.save.ordinal in backlog.waiting:
                backlog.finish(uploaded)
            self._answers += 1
        finally:
            backlog.running = self._under_way = None

    async def _send(self, backlog: Backlog, result: SaveResult, began: float) -> SaveResult:
        """Upload a save, and then the done file that lets a later attempt adopt it."""
        repository, stage = storage_of(self._context, backlog)
        name, ranks = backlog.name_of(result), backlog.ranks_at(backlog.position)
        world_size = backlog.attempt.world_size
        try:
            files = await stage.upload(name, result.files)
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
        if origin := backlog.checkpoint_state.origin:
            try:
                entry = done_files.entry(name, origin, result, ranks, world_size)
                await repository.files.write(*entry)
            except OSError as error:
                log.warning("only this attempt can commit %s: %s", name, error)
        return result

    async def _handle_failure(
        self, backlog: Backlog, result: SaveResult, error: Exception, began: float
    ) -> None:
        """Fail the save, unless the bucket is to blame: then it waits, and is uploaded again."""
        is_gone = isinstance(error, FileNotFoundError)
        is_local = is_gone or isinstance(error, Unstorable)
        if not is_local and self._last_outage < began:
            await self._probe(backlog, write=True)
        if result.save.ordinal not in backlog.waiting:
            return
        begun = max((rank.saves_begun for rank in self._context.worker.ranks.values()), default=0)
        if is_gone and begun > result.save.ordinal + 1 and not backlog.is_irreplaceable(result):
            backlog.give_up(result)
        elif is_local or self._last_outage < began:
            backlog.fail(replace(result, permanent=isinstance(error, Unstorable)), error)
        else:
            log.warning("%s; the save of step %d waits for the bucket", error, result.save.step)

    async def probe(self) -> None:
        """Notice an outage in seconds, and its end. Between saves, worker 0 looks for the job."""
        if not (backlog := self._backlog):
            return
        state = (backlog, bool(backlog.waiting), self._answers)
        silence = self._silence.read(state, self._context.clock.monotonic())
        watches = backlog.position == 0 and backlog.attempt.stage == "running"
        if backlog.outage or backlog.waiting:
            if silence >= (OUTAGE_PROBE_SECONDS if backlog.outage else UPLOAD_PROBE_SECONDS):
                await self._probe(backlog, write=True)
        elif watches and silence >= IDLE_PROBE_SECONDS:
            await self._probe(backlog, write=False)

    async def _probe(self, backlog: Backlog, *, write: bool) -> None:
        was_away = backlog.outage is not None
        try:
            await storage_of(self._context, backlog)[1].probe(write)
        except OSError as error:
            if not backlog.outage:  # the first cause stays, since each new text would be a write
                log.warning("%s; saves wait until the bucket is back", error)
                backlog.set_outage(str(error)[:MAX_TEXT_LENGTH])
        else:
            if was_away:
                log.info("the bucket is back")
                backlog.set_outage(None)
        if was_away or backlog.outage:
            self._last_outage = self._context.clock.monotonic()
        self._answers += 1

    async def advise(self) -> None:
        """As worker 0, tell the others which of several unsettled saves may become the best."""
        context, backlog = self._context, self._context.worker.backlog
        if not (backlog and backlog.position == 0 and context.worker.active):
            return
        advice, several = backlog.advice, backlog.heard > backlog.checkpoint_state.settled + 1
        if several and advice.compared and advice != context.records.upload_advice:
            transaction = context.records.transaction(advice.token).swap(keys.UPLOADS, advice)
            await transaction.commit(context.store)

    async def fetch_best(self) -> None:
        """Only once a rank has asked for `job.best`."""
        worker = self._context.worker
        if not (backlog := worker.backlog) or not worker.active:
            return
        best = backlog.checkpoint_state.best
        if best is None or worker.staged_best == best.name:
            return
        if any(rank.wants == best.name for rank in worker.ranks.values()):
            repository, stage = storage_of(self._context, backlog)
            try:
                await stage.fetch(best.name, await repository.uploaded(best.name))
            except Damage as damage:
                raise OSError(f"cannot fetch the best checkpoint: {damage}") from None
            if worker.is_in(backlog.attempt):
                worker.staged_best = best.name

    async def make_room(self) -> None:
        """Delete from the stage what is neither to be uploaded nor to be read."""
        worker = self._context.worker
        if not (backlog := worker.backlog) or not backlog.checkpoint_state.ready:
            return
        state = (backlog, backlog.checkpoint_state.settled, backlog.changes)
        if state == self._cleared or len(worker.ranks) < backlog.attempt.ranks_per_worker:
            return
        _, stage = storage_of(self._context, backlog)
        await stage.clear(
            lambda name: (
                name not in backlog.to_keep_staged() and not self._is_unheard(name, backlog)
            )
        )
        self._cleared = state

    def _is_unheard(self, name: str, backlog: Backlog) -> bool:
        """Return whether it may be a save that the ranks are writing, or one of a later attempt."""
        worker = self._context.worker
        if worker.backlog is not backlog:
            return True
        step, token = step_of(name), backlog.attempt.token
        if step < backlog.last_step:
            return False
        begun = max((rank.saves_begun for rank in worker.ranks.values()), default=0)
        ordinals = range(backlog.heard, max(begun, backlog.heard) + UNHEARD_SAVES)
        return any(name == checkpoint_name(token, Save(n, step, "manual")) for n in ordinals)
