"""Tracks the Trainer's epoch and the position in it, and returns there on a resume."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

from laststep._adapters import trainers
from laststep._resume_check import findings
from laststep.errors import UsageError
from laststep.torch import _random
from laststep.torch._sources.tracked_loader import TrackedLoader
from laststep.transformers import _arguments
from laststep.transformers._data.position import Batching, Position, carry_over
from laststep.transformers._data.training_data import TrainingData, track

Method = Callable[..., Any]


class Epochs:
    """Tracks the epochs of one call of `train()`.

    `saved` is the dict that `Run.load` fills with a checkpoint's progress. It is empty in a new
    run.
    """

    def __init__(self, trainer: Any, saved: Mapping[str, Any]) -> None:
        self._trainer, self._saved = trainer, saved
        self._data: TrainingData | None = None
        self._evaluations: dict[str, TrackedLoader] = {}
        self._number = self._first_step = self._steps_per_epoch = 0
        self.count = 0
        """The number of epochs after which the Trainer's loop ends."""
        self._generators: Mapping[str, Any] = {}
        """The states of the global generators when the epoch began."""
        self._beginning: Mapping[str, Any] | None = None
        """The epoch, step and random generator states at this epoch's `on_epoch_begin`."""
        self._has_length = True
        self._length_changed = False
        self.under_way = False
        """Whether the current epoch has had a step."""

    def wrap(self, patches: trainers.Patches) -> None:
        """Wraps the Trainer's methods that compute an epoch's length and that build its loaders."""
        patches.wrap(self._trainer, "set_initial_training_values", self._measure_epoch)
        patches.wrap(self._trainer, "_get_dataloader", self._make_loader)
        patches.callback(self._close)

    def describe(self) -> dict[str, Any]:
        """Returns the current epoch and the position in its data, for a checkpoint."""
        evaluations = {key: each.describe(None) for key, each in self._evaluations.items()}
        epoch = {"number": self._number, "first_step": self._first_step, "random": self._generators}
        return {
            "epoch": epoch,
            "epoch_beginning": self._beginning,
            "steps_per_epoch": self._steps_per_epoch,
            "epoch_length_changed": self._length_changed,
            "data": self._data.describe(self.under_way) if self._data else None,
            "evaluations": self._saved.get("evaluations", {}) | evaluations,
        }

    @property
    def at_last_step(self) -> bool:
        """Returns whether the current epoch has had all its steps."""
        steps = self._trainer.state.global_step - self._first_step
        return bool(steps >= self._steps_per_epoch)

    @property
    def are_over(self) -> bool:
        """Returns whether the last epoch has ended."""
        return self._number >= self.count

    def tracked(self, loader: Any) -> Any:
        """Returns the proxy that follows the training `loader`, or else `loader` itself."""
        return self._data if self._data and loader is self._data.prepared else loader

    def find_position(self, guess: tuple[int, int], knows_generators: bool) -> tuple[int, int]:
        """Returns the epoch in which training starts, and how many of its batches are done.

        `guess` is the Trainer's own answer, from dividing the step by an epoch's length. That is
        wrong for a streaming dataset or an epoch that was cut short, so it is used only if the job
        has no checkpoint. `knows_generators` says that the checkpoint has this rank's random
        states.
        """
        saved, args, step = self._saved, self._trainer.args, self._trainer.state.global_step
        steps = guess[1] // args.gradient_accumulation_steps
        self._number, self._generators = guess[0], _random.capture()
        if saved:
            self._number, self._generators = saved["epoch"]["number"], saved["epoch"]["random"]
            steps = step - saved["epoch"]["first_step"]
            if args.ignore_data_skip and not saved.get("data"):
                steps = 0  # its earlier attempts began the epoch again, so no position is known
            self._beginning = saved.get("epoch_beginning")
        self.under_way = steps > 0
        if self._data and saved.get("data"):
            position = self._carry_over(saved["data"], self._data.batching)
            self._data.resume(saved["data"], position, step)
            steps, self.under_way = position.steps(self._data.batching), position != Position()
        elif steps and saved and self._has_length and self._length_changed:
            self._restart_epoch(f"an epoch's length was {saved['steps_per_epoch']} steps")
            steps, self.under_way = 0, False
        elif steps and self._data:
            earlier = self._generators if saved and knows_generators else None
            self._data.skip(steps * args.gradient_accumulation_steps, earlier)
        self._first_step = step - steps
        return self._number, steps * args.gradient_accumulation_steps

    def begin(self, method: Method, args: Any, state: Any, control: Any) -> Any:
        """Records the step and the random states, and calls the callbacks' `on_epoch_begin`.

        It does nothing for an epoch that is resumed in the middle, where `repeat_beginning` has
        made the call already.
        """
        if not (self.under_way and self._beginning):
            self._beginning = {
                "epoch": state.epoch,
                "step": state.global_step,
                "random": _random.capture(),
            }
            control = method(args, state, control)
        if not self.under_way:
            self._begin(self._number)
        self.under_way = True
        return control

    def after_start_up(self) -> None:
        """Records the dataset's and collator's attributes once `on_train_begin` has run.

        A checkpoint holds only the attributes that callbacks change after this.
        """
        if self._data:
            self._data.datasets.forget_changes()

    def restore_datasets(self) -> None:
        """Restores what callbacks had changed in the dataset and the collator."""
        if self._data and (saved := self._saved.get("data")):
            self._data.restore_datasets(saved["datasets"], self._trainer.state.global_step)

    def repeat_beginning(self) -> None:
        """Calls the callbacks' `on_epoch_begin` again, when a run resumes in mid-epoch.

        They see the epoch, the step and the random states that they saw when the epoch first began.
        """
        if self.under_way and (then := self._beginning):
            handler, state = self._trainer.callback_handler, copy.copy(self._trainer.state)
            state.epoch, state.global_step = then["epoch"], then["step"]
            _random.restore(then["random"])
            control = copy.copy(self._trainer.control)
            type(handler).on_epoch_begin(handler, self._trainer.args, state, control)

    def end(self) -> None:
        """Moves on to the next epoch, unless `max_steps` has ended training within this one."""
        state = self._trainer.state
        # A stream's "epoch" is as long as the run, so reaching its last step ends nothing.
        if state.global_step < state.max_steps or (self._has_length and self.at_last_step):
            self._begin(self._number + 1)

    def require_tracked(self) -> None:
        """Raises `UsageError` if the step that is beginning has not used the tracked loader."""
        if self._data and not self._data.position.taken:
            raise UsageError(
                "the Trainer trains on another loader than get_train_dataloader()'s, so a resume "
                "would lose its position in the data: have get_train_dataloader() return the "
                "loader that is trained on"
            )

    def _begin(self, number: int) -> None:
        """Records that epoch `number` starts at the current step."""
        self._number, self._first_step = number, self._trainer.state.global_step
        self._generators, self.under_way = _random.capture(), False

    def _carry_over(self, saved: Mapping[str, Any], now: Batching) -> Position:
        """Converts the saved position in the epoch to the present batch size and number of ranks.

        It reports each changed setting, other than the number of ranks, as an edit by the user.
        """
        before, position = Batching(**saved["batching"]), Position(**saved["position"])
        changes = now.changes_since(before)
        carried = position if position == Position() else carry_over(position, before, now)
        if carried is None:
            self._restart_epoch(", ".join(f"{name} {change}" for name, change in changes.items()))
        changes.pop("the number of ranks", None)  # a resize is no edit of the script
        for name, change in changes.items():
            _arguments.note_edit(name, change, self._trainer.state.global_step)
        return carried or Position()

    def _restart_epoch(self, change: str) -> None:
        """Reports that the epoch starts over, since an edit has made the position in it unknown.

        `change` describes the edit. Unless the user has allowed this with `ignore_data_skip`, it
        raises `UsageError` instead.
        """
        if not self._trainer.args.ignore_data_skip:
            raise UsageError(
                f"{change}, so the samples that are left of this epoch cannot be told from those "
                "that have been trained on: undo the change, set ignore_data_skip=True to begin "
                f"the epoch again, or {_arguments.NEW_RUN}"
            )
        findings.note_edit("ignore_data_skip", f"{change}, so the epoch begins again")

    def _measure_epoch(self, method: Method, args: Any, loader: Any, *more: Any) -> tuple[Any, ...]:
        """Starts tracking the training loader, when the Trainer computes the steps in an epoch.

        It wraps `set_initial_training_values`. Raises `UsageError` if an epoch's length has changed
        since the checkpoint and `num_train_epochs` decides when the run ends.
        """
        epochs, self._steps_per_epoch, *rest = method(args, loader, *more)
        self._has_length = epochs != sys.maxsize
        self._close()
        if trainers.in_job():
            self._data = TrainingData(loader, self._trainer)
        if args.ignore_data_skip and trainers.in_job() and not (self._has_length or self._saved):
            raise UsageError(
                "a job reads a stream up to its position when it resumes, and ignore_data_skip "
                "suggests that the script does too: remove it, and any skipping of the script's own"
            )
        self._length_changed = self._saved.get("epoch_length_changed", False)
        before = self._saved.get("steps_per_epoch", self._steps_per_epoch)
        if self._has_length and before != self._steps_per_epoch:
            if args.max_steps < 0:
                raise UsageError(
                    f"an epoch had {before} steps and now has {self._steps_per_epoch}, so "
                    "num_train_epochs would end the run at the wrong point: change "
                    "gradient_accumulation_steps to keep the total batch size, or set max_steps"
                )
            self._length_changed = True
        if self._has_length and self._length_changed and args.max_steps > 0:
            epochs += self._saved["epoch"]["number"] + 1  # max_steps ends the run, as it should
        self.count = epochs
        return epochs, self._steps_per_epoch, *rest

    def _make_loader(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        """Has the Trainer build a DataLoader, and tracks an evaluation's persistent workers.

        It wraps `_get_dataloader`. Only persistent DataLoader workers carry random state from one
        evaluation to the next.
        """
        # Those outlast an evaluation, so the states of their generators matter.
        prepared, key = method(*args, **kwargs), kwargs.get("dataloader_key")
        keeps_workers = self._trainer.args.dataloader_persistent_workers and trainers.in_job()
        if key is not None and keeps_workers and (tracked := track(prepared)):
            self._evaluations[key] = tracked
            if saved := self._saved.get("evaluations", {}).get(key):
                tracked.resume(saved)
        return prepared

    def _close(self) -> None:
        if self._data:
            self._data.close()
        self._data = None
