"""One call of `trainer.fit()`, as a job's state.

A step is counted just before the next batch is fetched, or the next epoch begins, or `fit` returns.
By then its validation, schedulers, early stopping and `ModelCheckpoint` are all behind it. No
callback hook falls at those points, so some methods of this one trainer's loops are wrapped.

Lightning's own restart logic guesses at what a checkpoint has interrupted, and skips or repeats
work to suit: it drops that epoch's plateau schedulers, for one. Ours interrupt nothing, so the
loops are given their counts and told that they are not restarting.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from laststep import _trainers
from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep.job import Job, join
from laststep.lightning._data import Position
from laststep.torch import State, _random
from laststep.torch._ddp import Replicas

_SAVER_FIELDS = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)
"""What `ModelCheckpoint` leaves out of its state, and would save a step twice without."""
Method = Callable[..., Any]


class Fit(_trainers.Patches):
    def __init__(self, trainer: Any, savers: list[Any]) -> None:
        super().__init__()
        self.job: Job | None = None
        self._trainer = trainer
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._savers = {saver.state_key: saver for saver in savers}
        self._unplaced = {key for key, saver in self._savers.items() if saver.dirpath is None}
        self._position = Position(self._loop)
        self._replicas = Replicas({})
        self._best_model = _trainers.BestModel()
        self._metrics = _trainers.Forwarder()
        self._saved: dict[str, Any] = {}
        """The checkpoint's, until training is under way again."""
        self._sums: dict[str, Any] = {}
        self._at_build: dict[str, Any] = {}
        """The generators, as `train_dataloader()` and `val_dataloader()` last found them."""
        self._counted = 0
        """The `global_step` of the last count. It rises by two for a GAN's one step."""
        self._mid_epoch: bool | None = None
        """`None` wherever there can be no save."""
        self._finishing = False
        self.wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._join)

    @property
    def _job(self) -> Job:
        assert self.job is not None
        return self.job

    def _join(self, restore: Method, path: Any = None, weights_only: bool | None = None) -> None:
        trainer, loop, epoch_loop = self._trainer, self._loop, self._epoch_loop
        self.job = job = join(self, step=_step_of(path, weights_only))
        self.wrap(loop, "run", self._run)
        for kind, owner in ("train", loop), ("val", epoch_loop.val_loop):
            self.wrap(owner, "setup_data", functools.partial(self._build_loaders, kind, owner))
        self.wrap(loop, "_load_combined_loader_states", self._before_first_iter)
        self.wrap(loop, "on_advance_start", self._before_epoch)
        self.wrap(epoch_loop, "reset", self._reset_counts)
        self.wrap(epoch_loop, "on_run_start", self._start_loader)
        self.wrap(epoch_loop, "advance", self._before_batch)
        self.section(epoch_loop.val_loop, "run", job, "validate")
        if _trainers.in_job():
            # Its handler starts a broadcast on one rank alone, and then exits as if all were well.
            self.set(trainer._signal_connector, "register_signal_handlers", lambda: None)
            self.set(epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
        if job.checkpoint:
            # Hyperparameters are often objects, and the job wrote this file itself.
            restore(str(job.checkpoint.directory / _trainers.LIGHTNING_FILE), bool(weights_only))
        else:
            restore(path, weights_only)

    # The job's state.

    def save(self, checkpoint: Checkpoint) -> Any:
        if self._mid_epoch is None:
            raise UsageError("a Trainer is saved only between steps: remove job.save()")
        trainer, loop = self._trainer, self._loop
        progress = {
            "mid_epoch": self._mid_epoch,
            "finished": self._finishing,
            "should_stop": bool(trainer.should_stop),
            "accumulate": trainer.accumulate_grad_batches,
            "reloaded": [
                loop._last_train_dl_reload_epoch,
                self._epoch_loop.val_loop._last_val_dl_reload_epoch,
            ],
            "at_build": dict(self._at_build),
            "validated": any(map(_has_workers, self._val_loaders())),
            "data": self._position.describe(self._mid_epoch),
            "random": self._position.capture_random(),
            "metrics": dict(trainer.callback_metrics),
            "sums": self._sums | self._epoch_sums() if self._mid_epoch else {},
            "ddp": self._replicas.describe(),
            "savers": {
                key: {name: vars(saver).get(name) for name in ("dirpath", *_SAVER_FIELDS)}
                for key, saver in self._savers.items()
            },
        }
        self._write(checkpoint.directory / _trainers.LIGHTNING_FILE)
        self._await_writing()
        if checkpoint.rank == 0:
            best = {Path(each.best_model_path) for each in self._savers.values() if each.monitor}
            progress["best"] = self._best_model.keep(sorted(filter(Path.is_file, best)), checkpoint)
        return State(progress=progress).save(checkpoint)

    def _write(self, path: Path) -> None:
        """A rank whose write fails must still reach the barrier at which the others wait."""
        failures: list[Exception] = []

        def hold_failure(write: Method, *args: Any, **kwargs: Any) -> None:
            try:
                write(*args, **kwargs)
            except Exception as failure:
                failures.append(failure)

        with _trainers.Patches() as patches:
            patches.wrap(self._trainer.strategy, "save_checkpoint", hold_failure)
            self._trainer.save_checkpoint(path, weights_only=False)
        if failures:
            raise failures.pop()

    def _await_writing(self) -> None:
        """`AsyncCheckpointIO` returns early. This joins its thread, and it starts another."""
        writer = self._trainer.strategy.checkpoint_io
        if getattr(writer, "_executor", None) is not None:
            writer.teardown()

    def load(self, checkpoint: Checkpoint) -> None:
        """The rest is loaded as `fit()` gets to it."""
        if not (checkpoint.directory / _trainers.LIGHTNING_FILE).exists():
            raise UsageError(
                f"{checkpoint.url} was not saved from a Lightning Trainer: start this run under "
                "another checkpoint.path"
            )
        saved, before = self._saved, _random.capture()
        State(progress=saved).load(checkpoint)
        _random.restore(before)  # so that what is still to be set up draws as it did at first
        self._at_build = dict(saved.get("at_build", {}))
        if checkpoint.rank >= checkpoint.world_size:
            # A new rank keeps its own generators: copies would repeat another rank's draws.
            saved["random"] = saved["data"]["at_iter"] = saved["data"]["at_fetch"] = {}
        if checkpoint.rank == 0:
            self._best_model.put_back(saved["best"], checkpoint)
        for key, fields in saved["savers"].items():
            if saver := self._savers.get(key):
                # The default folder is the logger's next version, which would forget the best.
                dirpath = fields["dirpath"] if key in self._unplaced else saver.dirpath
                vars(saver).update(fields, dirpath=dirpath)

    def _val_loaders(self) -> list[Any]:
        combined = self._epoch_loop.val_loop._combined_loader
        return [] if combined is None else combined.flattened

    def _epoch_sums(self) -> dict[str, Any]:
        """What `self.log(..., on_epoch=True)` has gathered so far."""
        return {
            key: {name: getattr(metric, name) for name in metric._defaults}
            for key, metric in self._epoch_loop._results.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }

    def _add_to_sums(self, update: Method, key: str, *args: Any) -> None:
        # A sum exists only once the module has logged to it again.
        metric = self._epoch_loop._results[key]
        for name, value in self._sums.pop(key, {}).items():
            setattr(metric, name, value.to(getattr(metric, name).device))
        update(key, *args)

    # The loops' methods, in the order in which they are first called.

    def _run(self, run: Method) -> None:
        trainer, job, saved = self._trainer, self._job, self._saved
        self._replicas = Replicas({"model": trainer.model})
        self._counted = trainer.global_step
        if job.checkpoint:
            trainer.should_stop = saved["should_stop"]
            trainer.accumulate_grad_batches = saved["accumulate"]
            trainer.callback_metrics.update(saved["metrics"])
            if job.done and not saved["finished"]:
                self._stop()
            if job.checkpoint.world_size == job.world_size:
                self._replicas.restore(saved["ddp"])
            elif saved["mid_epoch"]:
                self._rescale_position(job.checkpoint.world_size / job.world_size)
        job._restored()
        run()
        self._position.restore_random(self._saved.get("random", {}))  # if nothing was left to do
        with self._saveable(mid_epoch=False):
            self._count_step()
            self._finishing = True
            job.finish()

    def _rescale_position(self, factor: float) -> None:
        counts, group = self._batch_counts, self._trainer.accumulate_grad_batches
        batches = int(counts.ready * factor) // group * group
        counts.ready = counts.started = counts.processed = counts.completed = batches

    @property
    def _batch_counts(self) -> Any:
        return self._epoch_loop.batch_progress.current

    @property
    def _resuming_mid_epoch(self) -> bool:
        return bool(self._saved.get("mid_epoch"))

    def _build_loaders(self, kind: str, loop: Any, build: Method) -> None:
        """A resume builds them from the same draws, which may have chosen their data."""
        if loop._combined_loader is not None and not getattr(loop, f"_should_reload_{kind}_dl"):
            build()  # keeps those that it has
            return
        own = _random.capture()
        if self._saved and kind in self._at_build:
            _random.restore(self._at_build[kind])
        else:
            self._at_build[kind] = own
        build()
        if self._saved and not self._saved["random"]:  # a new rank
            _random.restore(own)

    def _before_first_iter(self, load_loaders: Method) -> None:
        if not self._saved:
            load_loaders()
            self._position.before_iter()
            return
        self._loop._combined_loader_states_to_load = []  # rank 0's, where each rank has its own
        if not self._resuming_mid_epoch:
            self._position.load_loaders(self._saved["data"])
            return
        self._position.prepare_to_skip()
        if self._trainer.current_epoch == 0:  # any later epoch calls `iter()` again
            self._position.rewind(self._saved["data"], self._batch_counts.ready)

    def _before_epoch(self, begin: Method) -> None:
        if self._saved:
            self._take_over()
        with self._saveable(mid_epoch=False):
            if not self._count_step():
                raise StopIteration
        if not self._resuming_mid_epoch:
            self._sums.clear()
        begin()

    def _take_over(self) -> None:
        saved, loop, val_loop = self._saved, self._loop, self._epoch_loop.val_loop
        # The fit loop keeps its restart stage, which spares a second `on_train_epoch_start`.
        loop._restarting = loop._resuming_from_checkpoint = False
        self._epoch_loop.on_iteration_done()
        val_loop.on_iteration_done()
        loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch = saved["reloaded"]
        for loader in self._val_loaders() if saved["validated"] else ():
            if getattr(loader, "persistent_workers", False):
                iter(loader)  # only the first one draws a seed
        if self._resuming_mid_epoch:
            self._sums = saved["sums"]
            self.wrap(self._epoch_loop._results, "update_metrics", self._add_to_sums)
        else:
            if loop._data_fetcher.length is None:  # the first `iter()` has read a batch ahead
                self._position.load_loaders(saved["data"])
            self._position.restore_random(saved["random"])
            self._saved = {}

    def _reset_counts(self, reset: Method) -> None:
        if not self._resuming_mid_epoch:
            reset()

    def _start_loader(self, start: Method, fetcher: Any) -> None:
        position, saved, batches = self._position, self._saved, self._batch_counts.ready
        if self._trainer.current_epoch > 0:
            position.rewind(saved["data"], batches) if saved else position.before_iter()
        start(fetcher)
        if not saved:
            position.before_first_batch()
            return
        with self._job.section("skip-batches"):
            position.move_forward(saved["data"], batches)
        position.restore_random(saved["random"])
        self._saved = {}

    def _before_batch(self, advance: Method, fetcher: Any) -> None:
        with self._saveable(mid_epoch=True):
            if not self._count_step():
                raise StopIteration
        self._position.before_batch()
        advance(fetcher)

    def _count_step(self) -> bool:
        """Whether to go on."""
        trainer = self._trainer
        if trainer.global_step == self._counted:
            return True
        self._counted = trainer.global_step
        self._metrics.report(self._job, trainer.callback_metrics)
        if not (going_on := self._job.advance()):
            self._stop()
        return going_on

    def _stop(self) -> None:
        self._trainer.should_stop = True
        self.set(self._loop, "min_epochs", 0)
        self.set(self._epoch_loop, "min_steps", None)
        # The epoch has not ended, and its end's hooks would look for a validation that never ran.
        self.set(self._loop, "on_advance_end", lambda: None)

    @contextlib.contextmanager
    def _saveable(self, mid_epoch: bool) -> Iterator[None]:
        self._mid_epoch = mid_epoch
        try:
            yield
        finally:
            self._mid_epoch = None


def _has_workers(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None


def _step_of(path: Any, weights_only: bool | None) -> int:
    """Of the `ckpt_path` from which a job begins while it has no checkpoint of its own."""
    if not (path and _trainers.in_job() and Path(path).is_file()):
        return 0
    return int(torch.load(path, "cpu", weights_only=weights_only, mmap=True)["global_step"])
