"""Finds out quickly whether modules and optimizers have changed in more than their numbers.

Describing a large model for a checkpoint takes longer than a step can spare. The description stays
true as long as every attribute is the same object, every tensor has the same memory, and nothing
that it summarizes has been changed in place.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from laststep.torch._changes.digests import SCALARS, digest, generator_state, has_data, write_marks
from laststep.torch._changes.object_graph import ObjectGraph, fields, is_data
from laststep.torch._checkpoint.wrappers import leaves

_MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Watch:
    """Remembers the objects in `graphs` and the state of `optimizers`, to notice any change.

    The values of the tensors for which `is_saved_whole` is true may change unnoticed.
    """

    def __init__(
        self,
        graphs: Iterable[ObjectGraph],
        optimizers: Iterable[Any],
        is_saved_whole: Callable[[torch.Tensor], bool],
    ) -> None:
        self._tables: list[Any] = []
        self._lists: list[Any] = []
        self._others: list[Any] = []
        """The objects whose attributes are not all in a dict."""
        values: list[Any] = []
        self.tensors: list[Any] = []
        """Every tensor that the objects hold."""
        for graph in graphs:
            for owner in graph.owners.values():
                self._add_owner(owner)
            values += [slot.value for slot in (graph.slots | graph.weights).values()]
        for optimizer in optimizers:
            states = [each for each in optimizer.state.values() if isinstance(each, dict)]
            self._tables += [optimizer.state, *states]
            self._lists += [optimizer.param_groups, *(g["params"] for g in optimizer.param_groups)]
            values += [value for state in states for value in state.values()]
        self.tensors = list({id(v): v for v in values if isinstance(v, torch.Tensor)}.values())
        self._plain = [each for each in self.tensors if _is_plain(each)]
        self._wrapped = [each for each in self.tensors if hasattr(each, "__tensor_flatten__")]
        unsaved = (each for each in self.tensors if has_data(each) and not is_saved_whole(each))
        self._compared = [
            (leaf, leaf.detach().clone()) for each in unsaved for leaf in leaves(each)
        ]
        self._digested = [each for each in values if _can_change_in_place(each)]
        self._objects, self._values = self._read_objects(), self._read_values()

    def _add_owner(self, owner: Any) -> None:
        if isinstance(owner, dict):
            self._tables.append(owner)
        elif isinstance(owner, list | tuple):
            self._lists.append(owner)
        elif isinstance(owner, nn.Module):
            self._tables += [vars(owner), *(vars(owner)[name] for name in _MODULE_TABLES)]
        elif isinstance(owner, torch.optim.Optimizer):
            self._tables.append(vars(owner))
        elif not isinstance(owner, torch.Tensor):
            self._others.append(owner)

    def _read_objects(self) -> list[Any]:
        """Returns every key, attribute and element. All but a few are listed by C code."""
        flatten = itertools.chain.from_iterable
        return [
            *flatten(self._tables),
            *flatten(map(dict.values, self._tables)),
            *flatten(self._lists),
            *(value for owner in self._others for _, value in fields(owner)),
        ]

    def _read_values(self) -> list[Any]:
        inner = [leaf for each in self._wrapped for leaf in leaves(each)]
        return [
            list(map(torch.Tensor.data_ptr, self._plain + inner)),
            list(map(_REQUIRES_GRAD, self.tensors)),
            [(digest(each), write_marks(each)) for each in self._digested],
        ]

    def has_changed(self) -> bool:
        """Returns whether anything has changed since this object was made."""
        objects = self._read_objects()
        return not (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._read_values() == self._values
            and all(itertools.starmap(torch.equal, self._compared))
        )


def _is_plain(tensor: Any) -> bool:
    return not hasattr(tensor, "__tensor_flatten__") and has_data(tensor)


def _can_change_in_place(value: Any) -> bool:
    """Returns whether a checkpoint can hold `value`, and it can change and stay the same object."""
    if type(value) in SCALARS or isinstance(value, type):
        return False
    if isinstance(value, torch.Tensor):
        return value.is_sparse
    if isinstance(value, tuple):
        return any(isinstance(e, torch.Tensor) or _can_change_in_place(e) for e in value)
    numpy = sys.modules.get("numpy")
    is_container = hasattr(value, "clear") or (numpy and isinstance(value, numpy.ndarray))
    return bool(is_container and is_data(value)) or generator_state(value) is not None
