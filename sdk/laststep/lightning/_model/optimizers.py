"""Loads the optimizers and schedulers, with what the run has changed and what the user has edited.

They are loaded after `on_train_start`, later than Lightning does it, so that a start-up hook finds
them as it did at first and cannot overwrite what has been loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from laststep.errors import UsageError
from laststep.lightning._builtins import builtin_callbacks
from laststep.lightning._data.loaders import at_epoch
from laststep.torch._changes.hyperparameters import Hyperparameters
from laststep.torch._trainers.framework_files import keeping_dtypes, keys_with_own_dtype

Groups = list[list[str | None]]
"""For each parameter group, the names that its parameters have in the module."""


class Optimizers:
    """Saves and restores the Trainer's optimizers and learning rate schedulers.

    Create it before training or a checkpoint changes them, since it records their initial settings.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._as_built = list(trainer.optimizers), self._schedulers()
        self._groups_as_built = self._groups()
        self._hyperparameters = [
            Hyperparameters(
                "optimizer" if len(trainer.optimizers) == 1 else f"optimizer {number}",
                optimizer,
                [each for each in self._schedulers() if _schedules(each, optimizer)],
            )
            for number, optimizer in enumerate(trainer.optimizers)
        ]

    def _schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def _names(self) -> dict[int, str]:
        return {id(each): name for name, each in self._trainer.lightning_module.named_parameters()}

    def _groups(self) -> list[Groups]:
        names = self._names()
        return [
            [[names.get(id(each)) for each in group["params"]] for group in optimizer.param_groups]
            for optimizer in self._trainer.optimizers
        ]

    def _classes(self) -> list[str]:
        return [type(each).__name__ for each in (*self._trainer.optimizers, *self._schedulers())]

    def describe(self) -> dict[str, Any]:
        """Returns the optimizers' parameter groups, classes and initial settings, for a save."""
        optimizers, groups, names = self._trainer.optimizers, self._groups(), self._names()
        return {
            "hyperparameters": [each.describe() for each in self._hyperparameters],
            "groups": None if groups == self._groups_as_built else groups,
            "classes": self._classes(),
            "own dtypes": keys_with_own_dtype(optimizers),
            "new optimizers": not _same_objects(optimizers, self._as_built[0]),
            "new schedulers": not _same_objects(self._schedulers(), self._as_built[1]),
            "with state": [
                names.get(id(parameter))
                for optimizer in optimizers
                for parameter, state in optimizer.state.items()
                if state
            ],
        }

    def load(self, saved: Mapping[str, Any], load: Callable[[], None]) -> None:
        """Rebuilds the optimizers and parameter groups that the saved run had, and loads them.

        `saved` is a result of `describe`, and `load` is the function that loads their state. Raises
        `UsageError` if the script now builds optimizers or schedulers of other classes.
        """
        trainer = self._trainer
        if saved.get("new optimizers"):
            trainer.strategy.setup_optimizers(trainer)  # as the run did, to unfreeze or to switch
        for groups, optimizer in zip(self._saved_groups(saved), trainer.optimizers, strict=False):
            self._regroup(optimizer, groups)
        for averaging in builtin_callbacks(trainer, "StochasticWeightAveraging"):
            if averaging._scheduler_state is not None:  # this puts its scheduler in place
                with at_epoch(trainer, averaging._latest_update_epoch):
                    averaging.on_train_epoch_start(trainer, trainer.lightning_module)
        if saved.get("classes", self._classes()) != self._classes():
            raise UsageError(
                f"the checkpoint has the state of {', '.join(saved['classes'])}, but "
                f"configure_optimizers() now builds {', '.join(self._classes())}. Undo the edit, "
                "or start a new run under another checkpoint.path. A run that switches them has "
                "to do so by calling trainer.strategy.setup_optimizers(trainer)"
            )
        with keeping_dtypes(trainer.optimizers, saved.get("own dtypes", ())):
            load()

    def apply_edits(self, saved: Mapping[str, Any]) -> None:
        """Replaces the loaded hyperparameters with those that the script now builds differently."""
        stored = saved.get("hyperparameters") or [None] * len(self._hyperparameters)
        was_replaced = saved.get("new optimizers") or saved.get("new schedulers")
        for hyperparameters, before in zip(self._hyperparameters, stored, strict=False):
            if not was_replaced:
                hyperparameters.apply_edits(before)
            elif (
                before
                and {**hyperparameters.describe(), "positions": before["positions"]} != before
            ):
                raise UsageError(
                    "the script changed what configure_optimizers() builds, but the run has since "
                    "replaced that optimizer or scheduler, so the edit has no clear meaning. Undo "
                    "it, or start a new run under another checkpoint.path"
                )

    def _saved_groups(self, saved: Mapping[str, Any]) -> list[Groups]:
        """Returns the parameter names in each group of each optimizer, as they were at the save.

        The list is empty if training had not changed the groups.
        """
        if "groups" in saved:
            return list(saved["groups"] or ())
        # A checkpoint without them may still have the record that a fine-tuning callback keeps.
        return [
            [group["params"] for group in groups]
            for callback in builtin_callbacks(self._trainer, "BaseFinetuning")[:1]
            for _, groups in sorted(callback._internal_optimizer_metadata.items())
        ]

    def _regroup(self, optimizer: Any, groups: Groups) -> None:
        """Rebuilds an optimizer's `param_groups` from `groups`, their lists of parameter names."""
        parameters = dict(self._trainer.lightning_module.named_parameters())
        del optimizer.param_groups[len(groups) :]
        for number, names in enumerate(groups):
            if all(name in parameters for name in names):
                contents = [parameters[name] for name in names]
                if number == len(optimizer.param_groups):
                    optimizer.param_groups.append(dict(optimizer.defaults))
                optimizer.param_groups[number]["params"] = contents
            elif number == len(optimizer.param_groups):
                raise UsageError(
                    f"the run added a group to its {type(optimizer).__name__} whose parameters "
                    "are not the LightningModule's: make them attributes of the module in __init__"
                )


def _schedules(scheduler: Any, optimizer: Any) -> bool:
    """Returns whether `scheduler` sets the learning rates of `optimizer`."""
    own = getattr(scheduler, "optimizer", None)
    return getattr(own, "_optimizer", own) is optimizer or own is optimizer


def _same_objects(some: list[Any], others: list[Any]) -> bool:
    return list(map(id, some)) == list(map(id, others))
