"""Carries the arguments of the Trainer and of Lightning's own callbacks across a resume.

An argument that the run has changed comes back from the checkpoint. One that the script now gives
differently takes effect. If both have happened, the edit is refused.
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
        """Returns the Trainer's arguments, as given and as they are now, and its timers."""
        now = time.monotonic()
        return {
            "settings": {"built": self._as_built, "now": self._values()},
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

    def _clocks(self) -> dict[str, tuple[Any, str]]:
        """Returns the object and attribute that hold the time of each timed validation or save."""
        model_checkpoints = {
            key: (callback, "_last_time_checked")
            for key, callback in self.model_checkpoints.items()
        }
        return {"validation": (self._trainer, "_last_val_time")} | model_checkpoints

    def restore_model_checkpoints(self, saved: Mapping[str, Any]) -> None:
        """Restores each `ModelCheckpoint`'s folder and last save, before Lightning loads its
        state.
        """
        for key, fields in saved["savers"].items():
            if callback := self.model_checkpoints.get(key):
                # The default folder is the logger's next version, which would forget the best.
                dirpath = (
                    fields["dirpath"] if key in self._with_default_dirpath else callback.dirpath
                )
                vars(callback).update(fields, dirpath=dirpath)

    def restore_clocks(self, saved: Mapping[str, Any]) -> None:
        """Makes timed validations and saves wait only for the rest of their intervals."""
        clocks = self._clocks()
        for key, seconds in saved.get("waited", {}).items():
            if key in clocks:
                setattr(*clocks[key], time.monotonic() - seconds)

    def restore(self, saved: Mapping[str, Any], only: tuple[str, ...] | None = None) -> None:
        """Sets each argument, or `only` those named, to its edited value or else to its saved
        one.
        """
        built, now = self._saved_values(saved)
        for name in built.keys() & self._as_built.keys() & set(only or built):
            is_edited = built[name] != self._as_built[name]
            setattr(*self._places[name], self._as_built[name] if is_edited else now.get(name))

    def note_edits(self, saved: Mapping[str, Any]) -> bool:
        """Reports the arguments that the script now gives differently, and returns whether any are.

        Raises `UsageError` if the run has itself changed such an argument.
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
        """Returns the arguments as the saved run's script built them, and as they were at the
        save.
        """
        if "settings" in saved:
            return saved["settings"]["built"], saved["settings"]["now"]
        # Such a checkpoint has only the values in use, and Lightning has loaded the patience.
        name = "accumulate_grad_batches"
        patience = {key: value for key, value in self._values().items() if "patience" in key}
        return patience | {name: self._as_built[name]}, patience | {name: saved["accumulate"]}

    def undo_early_stop(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether an edit gives more patience or time to a run that stopped for lack of it.

        It also clears the stopping reason of such an `EarlyStopping`.
        """
        built, lifted = self._saved_values(saved)[0], False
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
