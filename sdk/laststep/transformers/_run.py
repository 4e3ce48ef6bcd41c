"""One call of the Trainer's `train()`, as a job.

A step is counted only when all that belongs to it is over: its logging, evaluation and save, and
for an epoch's last step those of the epoch. The Trainer would not make them up after a resume. No
callback event falls at that point, so some of this one trainer's methods are wrapped.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from laststep import _trainers, packages
from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep.job import join
from laststep.torch import State, _random
from laststep.torch._ddp import Replicas
from laststep.transformers import _folders, _weights

_transformers = packages.require("transformers")
_accelerate = packages.require("accelerate")

_TIMINGS = ("_runtime", "_per_second", "_preparation_time")
Method = Callable[..., Any]


class Run(_transformers.TrainerCallback):  # type: ignore[misc,name-defined]
    """One call of `train()`: the job's state, and the trainer's last callback."""

    def __init__(self, trainer: Any, requested: Any) -> None:
        self._trainer = trainer
        self._output = Path(trainer.args.output_dir)
        self._saved: dict[str, Any] = {}
        self._best_model = _trainers.BestModel()
        self._metrics = _trainers.Forwarder()
        self._replicas = Replicas({})
        self._setup = _trainers.Patches()
        self._epoch: dict[str, Any] = {}
        """Where the epoch began: its `number`, `first_step` and the generators' state then."""
        self._steps_per_epoch = 0
        self._began = time.time()
        self._between_steps = self._finishing = self._stopped_early = False
        self.source = _folders.whole_start(requested, self._output)
        step = _folders.recorded_step(Path(self.source)) if self.source else None
        self.job = join(self, step=step or 0)
        if self.job.checkpoint:
            self.source = str(self.job.checkpoint.directory)
        elif not _trainers.in_job():
            self.source = requested
        else:
            _folders.check_start(requested, _accelerate.utils.gather_object([step]))

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        trainer = self._trainer
        with _trainers.Patches() as patches, self._setup:
            patches.wrap(trainer, "_init_training_state", self._find_position)
            patches.wrap(trainer, "_run_epoch", self._run_epoch)
            patches.wrap(trainer, "_maybe_log_save_evaluate", self._conclude_step)
            patches.wrap(trainer, "_finalize_training", self._finalize)
            patches.wrap(trainer, "_save_checkpoint", self._save_loadably)
            if _trainers.in_job():
                patches.wrap(trainer, "_issue_warnings_after_load", self._check_weights)
            patches.section(trainer, "_evaluate", self.job, "evaluate")
            patches.section(trainer, "_save_checkpoint", self.job, "trainer-save")
            if self._saved:
                # That evaluation is behind us, and another would cost early stopping its patience.
                self._setup.set(trainer.args, "eval_on_start", False)
            trainer.add_callback(self)
            patches.callback(trainer.remove_callback, self)
            yield

    # The job's state.

    def save(self, checkpoint: Checkpoint) -> Any:
        if not self._between_steps:
            raise UsageError("a Trainer is saved only between steps: use save_steps, not job.save")
        trainer, folder = self._trainer, str(checkpoint.directory)
        with _trainers.Patches() as patches:
            patches.set(trainer.args, "save_on_each_node", False)  # all nodes share this folder
            self._save_loadably(trainer.save_model, folder, _internal_call=True)
            trainer._save_optimizer_and_scheduler(folder)
            trainer._save_scaler(folder)
            trainer._save_rng_state(folder)
        progress = {
            "epoch": self._epoch,
            "steps_per_epoch": self._steps_per_epoch,
            "stopped_early": self._stopped_early,
            "finished": self._finishing,
            "seconds": time.time() - self._began,
            "unlogged_loss": trainer._tr_loss.item(),
            "logged_loss": trainer._total_loss_scalar,
            "logged_step": trainer._globalstep_last_logged,
            "first_step": trainer._initial_global_step,
            "flos": trainer.current_flos,
            "ddp": self._replicas.describe(),
        }
        if checkpoint.rank == 0:
            callbacks = [*self._stateful_callbacks(), trainer.control]
            state = dataclasses.replace(trainer.state, stateful_callbacks=callbacks)
            state.save_to_json(str(checkpoint.directory / _trainers.TRANSFORMERS_FILE))
            progress["best"] = self._best_model.keep(_folders.best_files(trainer.state), checkpoint)
            progress["output"] = [str(path) for _, path in _folders.newest_first(self._output)]
        return State(progress=progress).save(checkpoint)

    def load(self, checkpoint: Checkpoint) -> None:
        """The rest is loaded by `train()`."""
        if not (checkpoint.directory / _trainers.TRANSFORMERS_FILE).is_file():
            raise UsageError(
                f"{checkpoint.url} was not saved from a transformers.Trainer: start this run "
                "under another checkpoint.path"
            )
        before = _random.capture()
        State(progress=self._saved).load(checkpoint)
        _random.restore(before)  # the Trainer has yet to build its sampler from the initial seed
        if checkpoint.rank == 0:
            for step, folder in _folders.newest_first(self._output):
                if step > checkpoint.step and str(folder) not in self._saved["output"]:
                    _folders.set_aside(folder)
            self._best_model.put_back(self._saved["best"], checkpoint)
        self._trainer.accelerator.wait_for_everyone()

    def _stateful_callbacks(self) -> list[Any]:
        exportable = _transformers.trainer_callback.ExportableState
        return [c for c in self._trainer.callback_handler.callbacks if isinstance(c, exportable)]

    # The trainer's events.

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step != self.job.step and _trainers.in_job():
            raise UsageError(
                f"the Trainer went back to step {state.global_step} from {self.job.step}, as "
                "auto_find_batch_size does when memory runs out: set a batch size that fits"
            )
        trainer, saved, checkpoint = self._trainer, self._saved, self.job.checkpoint
        self._replicas = Replicas({"model": trainer.model_wrapped})
        self._began = time.time() - saved.get("seconds", 0)
        if checkpoint is None:
            return
        if checkpoint.world_size == args.world_size:
            self._replicas.restore(saved["ddp"])
        trainer._tr_loss += saved["unlogged_loss"]
        trainer._total_loss_scalar = saved["logged_loss"]
        trainer._globalstep_last_logged = saved["logged_step"]
        trainer._initial_global_step = saved["first_step"]
        trainer.current_flos = saved["flos"]
        trainer._load_rng_state(self.source)
        _restore_attributes(self._stateful_callbacks(), state.stateful_callbacks)
        self._stopped_early = saved["stopped_early"] or (self.job.done and not saved["finished"])
        self.job._restored()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        metrics = {name: value for name, value in logs.items() if not name.endswith(_TIMINGS)}
        self._metrics.report(self.job, metrics)

    # The trainer's methods.

    def _save_loadably(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        with _weights.under_loadable_names(self._trainer):
            return method(*args, **kwargs)

    def _check_weights(self, method: Method, result: Any) -> None:
        folder = self._trainer.state.best_model_checkpoint if self._finishing else self.source
        _weights.require_fit(self._trainer.model, result, folder)
        method(result)

    def _find_position(
        self, method: Method, max_steps: int, steps_per_epoch: int, epochs: int, *rest: Any
    ) -> tuple[int, int]:
        """The epoch to begin in, and the batches of it to skip."""
        position: tuple[int, int] = method(max_steps, steps_per_epoch, epochs, *rest)
        self._steps_per_epoch = steps_per_epoch
        saved, args = self._saved, self._trainer.args
        if saved and args.max_steps < 0 and saved["steps_per_epoch"] != steps_per_epoch:
            raise UsageError(
                f"an epoch had {saved['steps_per_epoch']} steps and now has {steps_per_epoch}, so "
                "num_train_epochs would end the run at the wrong point: change "
                "gradient_accumulation_steps to keep the total batch size, or set max_steps"
            )
        # The Trainer divides the step by an epoch's length, which a stream does not have and a
        # callback can cut short.
        if saved and (saved["steps_per_epoch"] == steps_per_epoch or epochs == sys.maxsize):
            self._epoch = saved["epoch"]
            steps = 0 if args.ignore_data_skip else self.job.step - self._epoch["first_step"]
            return self._epoch["number"], steps * args.gradient_accumulation_steps
        return position

    def _run_epoch(self, method: Method, **options: Any) -> None:
        trainer, number = self._trainer, options["epoch"]
        state = trainer.state
        self._setup.close()
        if self._stopped_early or state.global_step >= state.max_steps:
            trainer.control.should_training_stop = True  # it would train a step before it looked
            return
        resumed = number == options["epochs_trained"]
        batches = options["steps_trained_in_current_epoch"] if resumed else 0
        if batches and self._epoch and self.job.rank < self._ranks_before:
            # Some samplers shuffle with these. The Trainer sets them anew after the first fetch.
            _random.restore(self._epoch["random"])
        done = batches // trainer.args.gradient_accumulation_steps
        self._mark_epoch(number, state.global_step - done)
        method(**options)
        at_limit = state.global_step >= state.max_steps
        self._stopped_early = trainer.control.should_training_stop and not at_limit
        if state.global_step - self._epoch["first_step"] >= self._steps_per_epoch or not at_limit:
            self._mark_epoch(number + 1, state.global_step)
        self._count_step()

    @property
    def _ranks_before(self) -> int:
        return self.job.checkpoint.world_size if self.job.checkpoint else 0

    def _mark_epoch(self, number: int, first_step: int) -> None:
        self._epoch = {"number": number, "first_step": first_step, "random": _random.capture()}

    def _conclude_step(self, method: Method, *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        state, control = self._trainer.state, self._trainer.control
        last = state.global_step - self._epoch["first_step"] >= self._steps_per_epoch
        if not (last or control.should_epoch_stop or control.should_training_stop):
            self._count_step()

    def _count_step(self) -> None:
        if self._trainer.state.global_step > self.job.step:
            with self._saveable():
                if not self.job.advance():
                    self._trainer.control.should_training_stop = True

    def _finalize(self, method: Method, trial: Any, samples: int, _start: float) -> Any:
        # Before the best model is loaded, so that the weights belong with the optimizer's state.
        self._setup.close()
        self._finishing = True
        with self._saveable():
            self.job.finish()
        return method(trial, samples, self._began)

    @contextlib.contextmanager
    def _saveable(self) -> Iterator[None]:
        self._between_steps = True
        try:
            yield
        finally:
            self._between_steps = False


def _restore_attributes(callbacks: list[Any], saved: Mapping[str, Any]) -> None:
    """In place, so that the script's references and its arguments, such as the patience, hold."""
    for name, states in saved.items():
        namesakes = [callback for callback in callbacks if type(callback).__name__ == name]
        states = states if isinstance(states, list) else [states]
        for callback, state in zip(namesakes, states, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)
