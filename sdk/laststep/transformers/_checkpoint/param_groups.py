"""Saves and restores the optimizer's parameter groups, which a callback may add to in a run.

The Trainer loads the optimizer's state by position, into the groups that the script builds. So the
saved groups have to be rebuilt before that.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from laststep.errors import UsageError
from laststep.transformers._arguments import NEW_RUN

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class ParamGroups:
    """Saves and restores an optimizer's parameter groups, which a callback may change.

    Create it while the optimizer and its scheduler are as the script built them.
    """

    def __init__(self, model: Any, optimizer: Any, scheduler: Any) -> None:
        self._optimizer, self._scheduler = optimizer, scheduler
        self.parameters = {plain_name(name): each for name, each in model.named_parameters()}
        """The model's parameters by name, and any others that the optimizer trains."""
        known = set(map(id, self.parameters.values()))
        held = (each for group in optimizer.param_groups for each in group["params"])
        others = [each for each in held if id(each) not in known]
        self.outside_model = {f"#{number}": each for number, each in enumerate(others)}
        """The parameters that the optimizer trains and the model lacks, named `#0`, `#1`, ..."""
        self.parameters |= self.outside_model
        self._functions = list(getattr(scheduler, "lr_lambdas", ()))
        self._sizes: list[int] = []
        self._built = self._now = self._describe()

    def describe(self) -> dict[str, Any]:
        """Returns each group's parameter names and schedule function, for a checkpoint."""
        self.check()
        return {"built": self._built["names"], **self._now}

    def check(self) -> None:
        """Raises `UsageError` if the optimizer has gained something that a resume cannot rebuild.

        That is a parameter, or a function in the scheduler's `lr_lambdas`, that did not exist when
        training began.
        """
        if self._sizes != [len(group["params"]) for group in self._optimizer.param_groups]:
            self._now = self._describe()

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Rebuilds the saved groups. Their hyperparameters come later, with the optimizer's state.

        Raises `UsageError` if the script now builds the optimizer with other parameters.
        """
        if saved["built"] != self._built["names"]:
            before, now = (
                {(number, name) for number, group in enumerate(groups) for name in group}
                for groups in (saved["built"], self._built["names"])
            )
            names = sorted({name for _, name in before ^ now})[:3] or "their order"
            raise UsageError(
                f"the script gives the optimizer other parameters than it did ({names}), which "
                f"the checkpoint has no state for: undo the change, or {NEW_RUN}"
            )
        groups = self._optimizer.param_groups
        del groups[len(saved["names"]) :]
        groups.extend(dict(self._optimizer.defaults) for _ in saved["names"][len(groups) :])
        for group, names in zip(groups, saved["names"], strict=True):
            group["params"] = [self.parameters[name] for name in names]
        if self._functions:
            self._scheduler.lr_lambdas[:] = [self._functions[i] for i in saved["functions"]]
        self._now = self._describe()

    def _describe(self) -> dict[str, Any]:
        groups = self._optimizer.param_groups
        names = {id(each): name for name, each in self.parameters.items()}
        if any(id(each) not in names for group in groups for each in group["params"]):
            raise UsageError(
                "the optimizer was given a parameter that did not exist when training began, so "
                "a resume could not load it: make it part of the model before trainer.train()"
            )
        functions = list(getattr(self._scheduler, "lr_lambdas", ()))
        if any(each not in self._functions for each in functions):
            raise UsageError(
                "the scheduler was given a function that it did not have when training began, "
                "which a checkpoint cannot hold: reuse one of its lr_lambdas for the new group"
            )
        self._sizes = [len(group["params"]) for group in groups]
        return {
            "names": [[names[id(each)] for each in group["params"]] for group in groups],
            "functions": [self._functions.index(each) for each in functions],
        }


def plain_name(name: str) -> str:
    """Returns a parameter's name without wrappers' parts, such as `torch.compile`'s `_orig_mod`."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
