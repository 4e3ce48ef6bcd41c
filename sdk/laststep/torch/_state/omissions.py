"""Refuses a script that trains with state that its State does not hold."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from laststep.errors import UsageError
from laststep.torch._changes.digests import digest
from laststep.torch._data.unsaved_loaders import UnsavedLoaders
from laststep.torch._introspection.heap import instances
from laststep.torch._introspection.loop_body import require_advance_last, require_same_optimizers
from laststep.torch._parallel.groups import fsdp_groups
from laststep.torch._state import optimizer_steps
from laststep.torch._state.deepspeed.engine import PASS_THE_ENGINE, is_engine

_EXCLUDE = "If the script restores it by itself, say so with state.exclude()"


class OmissionCheck:
    """Finds optimizers, schedulers, modules and loaders that training uses but the State lacks.

    It searches all live Python objects at `join`, and checks again after the first step and
    whenever an optimizer steps. `is_saved` says whether the State saves an object, and `items` has
    the objects that the State was given.
    """

    def __init__(
        self, is_saved: Callable[[Any], bool], items: list[Any], current_step: Callable[[], int]
    ) -> None:
        self._is_saved, self._items, self._current_step = is_saved, items, current_step
        self._loaders = UnsavedLoaders(is_saved)
        self._watched: list[tuple[weakref.ref[Any], str]] = []
        """Each module and `GradScaler` outside the State, with a digest of it from `join`."""
        self._unsaved_optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """The first step of each optimizer outside the State, or -1 if it is older than `join`."""
        self._group_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """How many parameter groups each saved optimizer had when it was last checked."""

    def check_at_join(self) -> list[Optimizer]:
        """Raises `UsageError` if the State lacks an optimizer, scheduler or parameter of the run.

        SGD without momentum has no state, and may be left out. It returns the optimizers of that
        kind that train the State's parameters.
        """
        if next(self._problems(), None):
            gc.collect()  # what the script has dropped may still be on the heap
            if problem := next(self._problems(), None):
                raise UsageError(problem)
        optimizer_steps.listen(self._on_optimizer_step)
        return [each for each in self._unsaved_optimizers if self._trains_the_state(each)]

    def check_first_step(self, modules: Iterable[nn.Module], generators: Collection[str]) -> None:
        """Raises `UsageError` if the first step used or changed an object that is not saved.

        `generators` names the global random number generators from which that step has drawn.
        """
        self._loaders.check()
        require_advance_last(self._is_saved, generators)
        require_same_optimizers(self._is_saved)
        for optimizer in list(self._unsaved_optimizers):
            if optimizer.state and self._trains_the_state(optimizer):
                raise UsageError(_missing_message(optimizer, "that trains the State's parameters"))
        watched, self._watched = self._watched, []
        for reference, before in watched:
            if (each := reference()) is not None and _fingerprint(each) != before:
                raise UsageError(_missing_message(each, "that the first step changed"))
        for group in fsdp_groups(modules):
            if not (group.reduce_grads and group.all_reduce_grads):
                raise UsageError(
                    "a step ended while fully_shard held gradients that it had not reduced, which "
                    "cannot be saved: count one step for each optimizer update, not for each pass"
                )

    def _problems(self) -> Iterator[str]:
        """Yields an error message for each object that the State has to save, and lacks.

        It searches all live Python objects. It also remembers the other unsaved optimizers, modules
        and `GradScaler`s, to check later whether training uses them.
        """
        kinds = nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler
        found = instances(kinds, self._items)
        others = [each for each in found if not self._is_saved(each)]
        for each in others:
            if is_engine(each) and "module" in vars(each) and self._is_saved(each.module):
                yield f"the State's model is trained by a DeepSpeed engine: {PASS_THE_ENGINE}"
        for each in found:
            if isinstance(each, Optimizer) and self._is_saved(each):
                yield from self._missing_parameters(each)
        for each in others:
            if isinstance(each, Optimizer) and self._trains_the_state(each):
                self._unsaved_optimizers[each] = -1
                if not _is_stateless(each):
                    yield _missing_message(each, "that trains the State's parameters")
            elif isinstance(each, Optimizer):
                self._unsaved_optimizers[each] = -1
            elif isinstance(each, LRScheduler) and self._trains_the_state(
                vars(each).get("optimizer")
            ):
                yield _missing_message(each, "that sets the learning rate")
        inner = {id(c) for each in found if isinstance(each, nn.Module) for c in _children(each)}
        watched = [
            each
            for each in others
            if isinstance(each, torch.amp.GradScaler)
            or (isinstance(each, nn.Module) and id(each) not in inner)
        ]
        self._watched = [
            (weakref.ref(each), _fingerprint(each))
            for each in watched
            if not any(map(self._is_saved, _tensors(each)))
        ]

    def _missing_parameters(self, optimizer: Optimizer) -> Iterator[str]:
        """Yields an error message for each trained parameter of `optimizer` that is not saved."""
        self._group_counts[optimizer] = len(groups := _param_groups(optimizer))
        for number, group in enumerate(groups):
            for parameter in group["params"]:
                if parameter.requires_grad and not self._is_saved(parameter):
                    yield (
                        f"the State's {type(optimizer).__name__} trains a parameter of shape "
                        f"{list(parameter.shape)}, in group {number}, that the State lacks: add "
                        f"the module or the tensor that it belongs to. {_EXCLUDE}"
                    )

    def _trains_the_state(self, optimizer: Any) -> bool:
        """Returns whether the State saves an optimizer, or one of its parameters."""
        # The groups of the optimizer inside ZeRO-3 are empty between its updates.
        return (isinstance(optimizer, Optimizer) and self._is_saved(optimizer)) or any(
            self._is_saved(each) for group in _param_groups(optimizer) for each in group["params"]
        )

    def _on_optimizer_step(self, optimizer: Optimizer) -> None:
        """Raises `UsageError` if an optimizer that has just stepped has state that is not saved."""
        if self._is_saved(optimizer):
            if self._group_counts.get(optimizer) != len(_param_groups(optimizer)):
                for problem in self._missing_parameters(optimizer):
                    raise UsageError(problem)
            return
        # One that lives within a step, as in an inner loop or a probe, has nothing to save.
        first = self._unsaved_optimizers.setdefault(optimizer, self._current_step())
        lasts = first < self._current_step()
        if lasts and (optimizer.state or (first < 0 and not self._trains_the_state(optimizer))):
            raise UsageError(_missing_message(optimizer, "that has just made a step"))


def _param_groups(optimizer: Any) -> list[dict[str, Any]]:
    return list(getattr(optimizer, "param_groups", ()))


def _children(module: nn.Module) -> Iterable[Any]:
    return list(vars(module).get("_modules", {}).values())  # its constructor may have failed


def _is_stateless(optimizer: Optimizer) -> bool:
    """Returns whether an optimizer is plain SGD without momentum, which keeps no state."""
    is_sgd = type(optimizer) is torch.optim.SGD
    return is_sgd and not any(group["momentum"] for group in optimizer.param_groups)


def _tensors(value: Any) -> list[Any]:
    """Returns a module's first and last parameter and its first buffer, or `[]` for a non-module.

    These few tensors are a cheap way to tell whether the module is saved, or has changed.
    """
    if not (isinstance(value, nn.Module) and "_parameters" in vars(value)):
        return []
    parameters, buffers = list(value.parameters()), list(value.buffers())
    return parameters[:1] + parameters[-1:] + buffers[:1]


def _fingerprint(value: Any) -> str:
    """Returns a checksum of a module or a `GradScaler`, which shows whether a step has changed it.

    For a module, it covers only a few of the tensors.
    """
    if isinstance(value, torch.amp.GradScaler):
        return digest(value.is_enabled() and value.state_dict())
    # FSDP replaces a module's parameters whenever it runs.
    plain = [each for each in _tensors(value) if type(each) in (nn.Parameter, torch.Tensor)]
    return digest(plain if all(type(p) is nn.Parameter for p in _tensors(value)[:1]) else [])


def _missing_message(value: Any, which: str) -> str:
    """Returns the error message that tells the user to add the object `value` to the State.

    `which` is a clause that identifies the object, such as "that sets the learning rate".
    """
    return (
        f"the State lacks the {type(value).__name__} {which}, so a resume would start it again: "
        f"build it before laststep.join(), and add it to the State. {_EXCLUDE}"
    )
