"""Saves and restores the arguments of the Trainer and of Lightning's own callbacks.

An argument that was changed during training, as by a callback, comes back from the checkpoint. One
that the user has edited in the script takes effect. If both have happened, the edit is refused.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from laststep._resume_check import findings
from laststep.errors import UsageError
from laststep.lightning._builtins import builtin_callbacks

TRAINER_ARGUMENTS = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "reload_dataloaders_every_n_epochs",
)
LIMITS = ("max_epochs", "min_epochs", "max_steps", "min_steps")
_MODEL_CHECKPOINT_FIELDS = (
    "dirpath",
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)
"""The fields that `ModelCheckpoint` leaves out of its state, and needs to save no step twice."""


class Settings:
    """Saves and restores one Trainer's arguments. Create it before a checkpoint is loaded."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, loop = trainer, trainer.fit_loop
        self._places = {name: (trainer, name) for name in TRAINER_ARGUMENTS}
        """The object and the attribute that hold each argument, by the argument's name."""
        self._places |= {
            name: (loop if "epochs" in name else loop.epoch_loop, name) for name in LIMITS
        }
        for stopper in builtin_callbacks(trainer, "EarlyStopping"):
            self._places[f"patience for {stopper.monitor}"] = stopper, "patience"
        for timer in builtin_callbacks(trainer, "Timer"):
            self._places["max_time"] = timer, "_duration"
        self._as_built = self._values()
        self.model_checkpoints = {
            each.state_key: each for each in builtin_callbacks(trainer, "ModelCheckpoint")
        }
        self._with_default_dirpath = {
            key for key, callback in self.model_checkpoints.items() if callback.dirpath is None
        }

    def _values(self) -> dict[str, Any]:
        values = {name: getattr(*place, "") for name, place in self._places.items()}
        return {k: v for k, v in values.items() if v is None or type(v) in (int, float)}

    def take_as_built(self, names: tuple[str, ...]) -> None:
        """Records the present values of the arguments `names` as those that the script gave.

        A hook such as `on_fit_start` may have set them since the Trainer was built.
        """
        self._as_built |= {name: value for name, value in self._values().items() if name in names}

    def describe(self) -> dict[str, Any]:
        """Returns the Trainer's settings for a checkpoint.

        They are its arguments, both as the script gave them and as they are now, each
        `ModelCheckpoint`'s folder and last save, the seconds since each timed validation or save,
        and the limits that have stopped the run.
        """
        now = time.monotonic()
        return {
            "settings": {"built": self._as_built, "now": self._values()},
            "reached": self._reached_limits(),
            "savers": {
                key: {name: vars(callback).get(name) for name in _MODEL_CHECKPOINT_FIELDS}
                for key, callback in self.model_checkpoints.items()
            },
            "waited": {
                key: now - since
                for key, place in self._clocks().items()
                if (since := getattr(*place, None)) is not None
            },
        }

    def _reached_limits(self) -> list[str]:
        """Returns the names of `max_time` if it has run out, and of each patience that has."""
        return [
            name
            for name, (callback, attribute) in self._places.items()
            if (attribute == "_duration" and (callback.time_remaining() or 1) < 0)
            or (attribute == "patience" and callback.wait_count >= max(callback.patience, 1))
        ]

    def _clocks(self) -> dict[str, tuple[Any, str]]:
        """Returns where Lightning keeps the time of its last timed validation and timed saves.

        Each place is an object and an attribute name, on the Trainer or on a `ModelCheckpoint`.
        """
        model_checkpoints = {
            key: (callback, "_last_time_checked")
            for key, callback in self.model_checkpoints.items()
        }
        return {"validation": (self._trainer, "_last_val_time")} | model_checkpoints

    def restore_model_checkpoints(self, saved: Mapping[str, Any]) -> None:
        """Restores each `ModelCheckpoint` callback's folder and its record of its last save.

        Call it before Lightning loads the callbacks' states.
        """
        for key, fields in saved["savers"].items():
            if callback := self.model_checkpoints.get(key):
                # The default folder is the logger's next version, which would forget the best.
                dirpath = (
                    fields["dirpath"] if key in self._with_default_dirpath else callback.dirpath
                )
                vars(callback).update(fields, dirpath=dirpath)

    def restore_clocks(self, saved: Mapping[str, Any]) -> None:
        """Restores the time that had passed since Lightning's last timed validation and saves.

        A time-based `val_check_interval` or `train_time_interval` then goes on from where it was,
        rather than from zero.
        """
        clocks = self._clocks()
        for key, seconds in saved.get("waited", {}).items():
            if key in clocks:
                setattr(*clocks[key], time.monotonic() - seconds)

    def restore(self, saved: Mapping[str, Any], only: tuple[str, ...] | None = None) -> None:
        """Restores the Trainer's arguments from a checkpoint, except those that the user edited.

        An edited argument gets the script's new value. `only` limits this to the named arguments.
        """
        built, now = self._saved_values(saved)
        for name in built.keys() & self._as_built.keys() & set(only or built):
            is_edited = built[name] != self._as_built[name]
            setattr(*self._places[name], self._as_built[name] if is_edited else now.get(name))

    def note_edits(self, saved: Mapping[str, Any]) -> bool:
        """Reports each Trainer argument that the user has edited, and returns whether there is any.

        Raises `UsageError` if such an argument had also been changed during training.
        """
        built, now = self._saved_values(saved)
        for name, new in self._as_built.items():
            if built.get(name, new) == new:
                continue
            change = f"the script changed {name} from {built[name]} to {new}"
            if now.get(name) not in (built[name], new):
                raise UsageError(
                    f"{change}, which has no clear meaning now, because the run has set it to "
                    f"{now.get(name)} since. Undo the edit, or start a new run under another "
                    "checkpoint.path"
                )
            findings.note_edit(name, change)
        return any(built.get(name, new) != new for name, new in self._as_built.items())

    def _saved_values(self, saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the Trainer's arguments from a checkpoint, as two dicts.

        The first has the values that the script gave, and the second those in use at the save.
        """
        if "settings" in saved:
            return saved["settings"]["built"], saved["settings"]["now"]
        # Such a checkpoint has only the values in use, and Lightning has loaded the patience.
        name = "accumulate_grad_batches"
        patience = {key: value for key, value in self._values().items() if "patience" in key}
        return patience | {name: self._as_built[name]}, patience | {name: saved["accumulate"]}

    def undo_early_stop(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether a run that had stopped early may go on, as its limit is higher or gone.

        The limit is the Trainer's `max_time` or the patience of an `EarlyStopping`. For the latter,
        it also clears the callback's record of having stopped.
        """
        built = self._saved_values(saved)[0]
        removed = [name for name in saved.get("reached", ()) if name not in self._places]
        for name in removed:
            findings.note_edit(name, f"the script removed {name}, which had stopped the run")
        lifted = bool(removed)
        for name, (callback, attribute) in self._places.items():
            before, now = built.get(name), self._as_built.get(name)
            if before is None or now is None or now <= before:
                continue
            if attribute == "_duration":
                lifted |= before <= callback._offset < now
            elif attribute == "patience" and before <= callback.wait_count < now:
                reasons = type(callback.stopping_reason)
                if callback.stopping_reason == reasons.PATIENCE_EXHAUSTED:
                    callback.stopping_reason, callback.stopped_epoch = reasons.NOT_STOPPED, 0
                    lifted = True
        return lifted
