"""Says whether a State saves an object, directly or inside one of its items."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from laststep.torch._checkpoint.tensors import address_of
from laststep.torch._state.items import Item, entries_of
from laststep.torch._state.run_changes import RunChanges, held_objects


class SavedObjects:
    """Answers `obj in saved_objects` with whether a State saves that object or tensor.

    It is a snapshot of what the items hold when it is created. The objects in `others`, such as
    those that the script has excluded, count as saved too.
    """

    def __init__(self, items: list[Item], run: RunChanges, others: Iterable[Any]) -> None:
        self._objects = held_objects(items) | run.reached()
        # A state_dict gives other tensor objects than the parameters, with the same memory.
        self._addresses = {address_of(each) for item in items for each in item.tensors()}
        for each in [*(item.value for item in items), *others]:
            self._add(each)

    def __contains__(self, value: Any) -> bool:
        if id(value) in self._objects:
            return True
        return isinstance(value, torch.Tensor) and address_of(value) in self._addresses

    def _add(self, value: Any) -> None:
        """Counts `value` as saved, together with its submodules, parameters and contents."""
        self._objects.add(id(value))
        if isinstance(value, torch.nn.Module):
            self._objects |= {*map(id, value.modules()), *map(id, value.parameters())}
        elif not isinstance(value, dict | list | tuple):
            # What an object holds, or takes its state_dict from, is for its state_dict to save.
            for each in getattr(value, "__dict__", {}).values():
                self._objects.add(id(getattr(each, "__self__", each) if callable(each) else each))
        for _, element in entries_of(value):
            if not isinstance(element, int | float | str):
                self._add(element)
