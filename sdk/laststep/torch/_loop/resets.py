"""Restores the values that a script resets at an epoch's start, after a resume in mid-epoch.

A loop over epochs often begins with `progress["loss"] = 0`, `hidden = None` or `zero_grad()`. A
resume in mid-epoch runs those lines a second time, over the values that it has just restored.
"""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from laststep.torch._changes.digests import SCALARS, digest
from laststep.torch._changes.object_graph import ObjectGraph, assign, is_data, join, tensors_in

_LARGEST_COPY = 16 << 20


class RestoredValues:
    """A copy of the plain values in a State's items, taken right after a resume."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items, self._began = items, _clocks()
        self._values = {
            path: (digest(value), copy.deepcopy(value) if _is_small(value) else None)
            for path, _, _, value in self._places()
        }
        modules = [each for each in items.values() if isinstance(each, torch.nn.Module)]
        parameters = (parameter for each in modules for parameter in each.parameters())
        self._gradients = [
            (each, each.grad, each.grad._version) for each in parameters if each.grad is not None
        ]

    def undo_resets(self) -> list[str]:
        """Puts back the checkpoint's values that the script has zeroed or emptied since the resume.

        An example is `progress["loss"] = 0` at the top of an epoch. Values that have changed in any
        other way are left alone, and their names are returned.
        """
        changed = []
        for path, owner, key, value in list(self._places()):
            before, kept = self._values.get(path, (None, None))
            if before in (None, digest(value)) or _is_label_or_time(value, self._began):
                continue
            if kept is not None and _is_blank(value) and not isinstance(owner, tuple):
                _put_back(owner, key, value, kept)
            else:
                changed.append(path)
        for parameter, gradient, version in self._gradients:
            parameter.grad = gradient
            if gradient._version != version:
                changed.append("the pending gradients")
        return list(dict.fromkeys(changed))

    def _places(self) -> Iterator[tuple[str, Any, Any, Any]]:
        """Yields each piece of plain data inside the State's items, such as a count or a tensor.

        Each comes as its name for messages, the object that holds it, its key there, and its value.
        """
        others = set(map(id, self._items.values()))
        for name, item in self._items.items():
            if isinstance(item, torch.optim.Optimizer):
                # The empty tuple as its owner keeps a rate from being put back: it may be an edit.
                rates = [group.get("lr") for group in item.param_groups]
                yield f"{name}.lr", (), "lr", rates
            elif isinstance(item, list | torch.Tensor):
                yield from [(name, None, None, item)] if is_data(item) else ()
            else:
                graph = ObjectGraph(item, others)
                for path, slot in graph.slots.items():
                    if is_data(slot.value):
                        yield join(name, path), graph.owners[slot.owner], slot.key, slot.value


def _is_small(value: Any) -> bool:
    """Returns whether `value` is cheap to deep-copy: its tensors are autograd leaves, and small."""
    tensors = list(tensors_in(value))
    copyable = all(each.is_leaf for each in tensors)
    return copyable and sum(each.nbytes for each in tensors if not each.is_sparse) <= _LARGEST_COPY


def _is_blank(value: Any) -> bool:
    """Returns whether `value` looks as if the script has just reset it.

    That is so for zero, infinity, `None`, a bool, and a container that is empty or holds only
    these.
    """
    if value is None or isinstance(value, bool):
        return True
    if isinstance(value, int | float):
        return value == 0 or math.isinf(value)
    if hasattr(value, "any"):
        return not value.any()
    elements = value.values() if isinstance(value, dict) else value
    return (
        type(value) not in SCALARS and hasattr(value, "__len__") and all(map(_is_blank, elements))
    )


def _is_label_or_time(value: Any, began: tuple[float, ...]) -> bool:
    """Returns whether `value` is a string, or a clock's reading taken since those in `began`."""
    spans = zip(began, _clocks(), strict=True)
    is_time = type(value) is float and any(start <= value <= now for start, now in spans)
    return is_time or isinstance(value, str)


def _clocks() -> tuple[float, ...]:
    return time.time(), time.monotonic(), time.perf_counter()


def _put_back(owner: Any, key: Any, value: Any, kept: Any) -> None:
    """Replaces `value`, which `owner` holds under `key`, with the earlier copy `kept`.

    A list or a tensor is overwritten in place if possible, since a variable may refer to it too.
    """
    if isinstance(value, list) and isinstance(kept, list):
        value[:] = kept
    elif torch.is_tensor(value) and torch.is_tensor(kept) and value.shape == kept.shape:
        value.detach().copy_(kept)
    else:
        assign(owner, key, kept)
