"""Saves and loads the script's state, on the training thread, when the `Job` says so."""

from __future__ import annotations

import logging
import pickle
import time
from pathlib import Path

from laststep._adapters.base import Adapter
from laststep._loop.sequences import Sequences
from laststep._runtime.session import RankSession
from laststep._runtime.sync_state import retry_seconds
from laststep._saving import best, reported_loss
from laststep._saving.backlog import Backlog
from laststep._saving.best import Criterion, SaveRequest
from laststep._saving.ddp_order import DdpOrder
from laststep._saving.lockstep import Lockstep
from laststep._saving.save_task import SaveTask
from laststep.checkpoint import Checkpoint, State
from laststep.errors import SaveFailed, UsageError
from laststep_common.formats.naming import checkpoint_name, checkpoint_uuid
from laststep_common.protocol.messages import Committed, Save, SaveResult

log = logging.getLogger("laststep")

# No storage raises these, so a save that does will not succeed by being repeated.
_SCRIPT_ERRORS = (
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    NotImplementedError,
    TypeError,
    UsageError,
    pickle.PicklingError,
)


class Checkpointer:
    """One rank's checkpoints in a TrainingJob."""

    def __init__(self, state: State, session: RankSession) -> None:
        self._state, self._session, self._rank = state, session, session.rank
        self._lockstep = Lockstep(state, session.world_size, session.token)
        self._ddp_order = None if isinstance(state, Adapter) else DdpOrder()
        self.sequences = Sequences()
        self._backlog = Backlog(session)
        self._saving: SaveTask | None = None
        self._timed_checkpoint: Checkpoint | None = None
        """What `_saving` writes, if nothing is lost when a newer save takes its place."""
        self._failure: BaseException | None = None
        """What this rank's last finished save raised."""
        self._last_requested: Save | None = None
        self._metric_names: set[str] = set()
        self._best_offered: dict[str, float] | None = None

    def require_criterion(self, named: Criterion) -> None:
        """Raise `UsageError` unless the job chooses its best checkpoint as the script says."""
        if complaint := self._lacks_criterion("join(best=...)", named):
            raise UsageError(complaint)
        if self._criterion and self._criterion != named:
            raise UsageError(best.disagreement(named, self._criterion))

    def load(self) -> Checkpoint | None:
        resume = self._rank.orders.resume
        checkpoint = self._checkpoint_of(resume)
        if resume and checkpoint:
            self._session.train_state.load_state_dict(resume.train_state)
            with self._session.activity("restore"), self._session.time_breakdown.pause("restore"):
                if self._ddp_order:
                    self._ddp_order.load(checkpoint, self._session.world_size)
                if not resume.root:  # a run that starts from another's checkpoint has its own data
                    self.sequences.load(checkpoint)
                self._state.load(checkpoint)
        return checkpoint

    def prepare(self) -> None:
        if not self._rank.orders.directory:
            return
        if self._ddp_order:
            self._ddp_order.find_wrappers()
        if prepare := getattr(self._state, "prepare", None):
            prepare()

    def save(self, save: Save, request: SaveRequest | None, only_requested: bool) -> None:
        """Save. A request that the job cannot meet is refused after that, to lose no step.

        Unless the request is its only reason, a save is kept even if it is not the best.
        """
        refusal, on_all_ranks = None, False
        if request:  # whatever its metrics: only rank 0's count, and all ranks must wait alike
            self._last_requested = save
            self._note_metrics(request)
            if request.only_if_best and not save.interrupts:
                refusal = self._lacks_criterion("only_if_best")
                on_all_ranks = refusal is not None
                refusal = refusal or self._lacks_metric()
            if refusal or not only_requested:
                request = SaveRequest(request.metrics)
        keeps_training = not (save.end or save.interrupts)
        if keeps_training and self._rank.orders.directory and isinstance(self._state, Adapter):
            refusal = refusal or self._state.why_unresumable()
        with self._session.activity("save"), self._session.time_breakdown.pause("stall"):
            if self._rank.supersedes and self._timed_checkpoint:
                self._timed_checkpoint.superseded.set()
            # Never skipped because the last one still runs: the other ranks cannot know that.
            self._finish_saving()
            if not save.blocking:
                self._session.wait_for_upload(save)
            self._start_saving(save, request or SaveRequest())
            can_wait = on_all_ranks or not (self._saving and self._saving.may_be_collective)
            if save.blocking or (refusal and can_wait):
                # The first rank to exit would break the collectives of those still saving.
                self._await_settling(save)
            if save.end:
                self._repeat_until_committed(save, request)
            elif save.interrupts and (error := self._rank.orders.save_error):
                log.warning(
                    "the save of step %d failed (%s). Training goes on, and it is tried again.",
                    *(save.step, error),
                )
        if refusal:
            raise UsageError(refusal)

    def _repeat_until_committed(self, save: Save, request: SaveRequest | None) -> None:
        """Make the save that ends the loop again while it fails: only the ranks hold its steps."""
        rank, failures = self._rank, 0
        while error := rank.orders.save_error:
            if isinstance(self._failure, _SCRIPT_ERRORS):
                raise SaveFailed(
                    f"the last checkpoint, of step {save.step}, failed: {error}"
                ) from self._failure
            failures += 1
            log.warning(
                "the last checkpoint, of step %d, failed (%s). It is tried again in %g s.",
                *(save.step, error, retry_seconds(failures)),
            )
            time.sleep(retry_seconds(failures))
            with self._session.lock:
                save = rank.repeat(save)
                rank.beat += 1
            if request:
                self._last_requested = save
            self._start_saving(save, request or SaveRequest())
            self._await_settling(save)

    def best(self) -> Checkpoint | None:
        with self._session.activity("save"), self._session.time_breakdown.pause("stall"):
            if self._last_requested is not None:
                self._await_settling(self._last_requested)
            with self._session.lock:
                while (found := self._rank.orders.best) and self._rank.orders.best_is_remote:
                    self._rank.wants = found.name
                    self._session.wait_until(self._best_is_local_or_another)
        if complaint := self._lacks_criterion("job.best") or self._lacks_metric():
            raise UsageError(complaint)
        offered, criterion = self._best_offered, self._criterion
        if offered and criterion and criterion.prefers(offered, found.metrics if found else None):
            log.warning(
                "job.best is not the checkpoint with %s, since that could not be saved or read.",
                offered,
            )
        return self._checkpoint_of(found)

    @property
    def _criterion(self) -> Criterion | None:
        orders = self._rank.orders
        return Criterion(orders.best_metric, orders.best_mode) if orders.best_metric else None

    def _lacks_criterion(self, use: str, example: Criterion | None = None) -> str | None:
        orders = self._rank.orders
        if orders.best_metric != "":  # an older sidecar does not say
            return None
        example = example or best.infer(self._metric_names)
        return best.not_kept(use, example, keeps_checkpoints=orders.directory is not None)

    def _lacks_metric(self) -> str | None:
        if self._criterion is None or self._rank.orders.best is not None:
            return None
        return best.absent(self._criterion, self._metric_names)

    def _note_metrics(self, request: SaveRequest) -> None:
        if self._session.index:
            return
        if self._criterion and self._criterion.prefers(request.metrics, self._best_offered):
            self._best_offered = request.metrics
        if request.names <= self._metric_names:
            return
        self._metric_names |= request.names
        usual, chosen = best.infer(self._metric_names), self._criterion
        if usual and chosen and usual.metric == chosen.metric and usual != chosen:
            log.warning(
                "spec.checkpoint.best is %s, which for a metric of that name usually keeps the "
                "worst checkpoint. Change its mode, or, if it is meant, pass best=(%r, %r) to "
                "laststep.join(), so that the script does the same outside a job.",
                *(chosen, chosen.metric, chosen.mode),
            )

    def _best_is_local_or_another(self) -> bool:
        orders = self._rank.orders
        return not (orders.best and orders.best_is_remote and orders.best.name == self._rank.wants)

    def _checkpoint_of(self, committed: Committed | None) -> Checkpoint | None:
        orders = self._rank.orders
        if committed is None or orders.directory is None:
            return None
        directory = orders.resume_directory if committed.root else None
        return Checkpoint(
            directory=Path(directory or orders.directory, committed.name),
            url=f"{committed.root or orders.url}/{committed.name}",
            step=committed.step,
            reason=committed.reason,
            uuid=committed.uuid,
            metrics=committed.metrics,
            rank=self._session.index,
            world_size=committed.world_size,
        )

    def _start_saving(self, save: Save, request: SaveRequest) -> None:
        session, orders = self._session, self._rank.orders
        blank = SaveResult(
            save,
            stop=self._rank.stop,
            metrics=request.metrics,
            only_if_best=request.only_if_best,
            train_state=session.train_state.state_dict(),
        )
        if orders.directory is None:
            session.deliver(blank)
            return
        name = checkpoint_name(session.token, save)
        checkpoint = Checkpoint(
            directory=Path(orders.directory, name),
            url=f"{orders.url}/{name}",
            step=save.step,
            reason=save.reason,
            blocking=save.blocking,
            uuid=checkpoint_uuid(session.token, save),
            metrics=request.metrics,
            rank=session.index,
            world_size=session.world_size,
        )
        reported_loss.check(self._state, session.metrics, checkpoint)
        is_timed = save.reason in ("periodic", "hint") and save != self._last_requested
        is_pinned = save.step in orders.pinned_steps
        self._timed_checkpoint = checkpoint if is_timed and not is_pinned else None
        done_file = self._backlog.add(checkpoint, blank)
        self._saving = SaveTask(checkpoint, blank, session.deliver, self._lockstep, done_file)
        self._saving.start(self._state, orders.save_timeout, self._write_extras)

    def _write_extras(self, checkpoint: Checkpoint) -> None:
        self.sequences.save(checkpoint)
        if self._ddp_order:
            self._ddp_order.save(checkpoint)

    def _finish_saving(self) -> None:
        if self._saving is not None:
            self._saving.wait()
            self._failure, self._saving = self._saving.failure, None

    def _await_settling(self, save: Save) -> None:
        if self._rank.settled(save) and not save.blocking:
            return
        self._finish_saving()
        with self._session.lock:
            self._session.wait_until(lambda: self._rank.settled(save))
