"""Keeps the items of one State, encodes them for a save, and checks them against a checkpoint."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from laststep.checkpoint import Checkpoint
from laststep.torch._changes.object_graph import join
from laststep.torch._checkpoint.collector import Collector
from laststep.torch._parallel.mesh import DataParallel
from laststep.torch._parallel.ranks import rank_and_world_size
from laststep.torch._state.classify import items_of, parameters_in
from laststep.torch._state.deepspeed import engine as deepspeed
from laststep.torch._state.items import AttributesOnly, Generator, Item, Module
from laststep.torch._state.optimizers import (
    OpaqueOptimizer,
    optimizer_item,
    without_random_rounding,
)
from laststep.torch._state.run_changes import attributes_of, held_objects

_DIFFERENCES_SHOWN = 20


class ItemSet:
    """Holds the items of one State, and encodes them for a save.

    Beside the objects that the script passed to the State, it has any optimizer that one of them
    keeps as an attribute.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.all: list[Item] = []
        """Every item, in the order in which items are saved and loaded."""
        pairs = deepspeed.without_parts(given).items()
        self.add([item for pair in pairs for item in items_of(*pair, self.parameters)])
        self.add(list(self._inner_optimizers()))

    def parameters(self) -> dict[int, tuple[str, Any]]:
        """Returns each tensor that an optimizer may train, with its name, by the tensor's `id`."""
        return parameters_in(self.all)

    def add_plain_sgd(self, optimizer: Any) -> None:
        """Adds an item for a momentum-free SGD optimizer that the script did not pass to its State.

        Such an optimizer has no state to lose, but the loop may change its learning rate.
        """
        self.add([self._optional(f"SGD of {self._first_name(optimizer)}", optimizer)])

    def with_on_join(self) -> list[Any]:
        """Returns the State's objects, such as Loaders, that have an `on_join` hook to call."""
        return [item.value for item in self.all if _has_on_join(item)]

    def values(self) -> dict[str, Any]:
        """Returns the State's objects by name, without loaders and random number generators.

        Objects whose `state_dict` a framework saves are left out too.
        """
        return {
            item.name: item.value
            for item in self.all
            if not (_has_on_join(item) or isinstance(item, AttributesOnly | Generator))
        }

    def add(self, items: list[Item]) -> None:
        """Adds items, and raises `ValueError` if two items then have the same name."""
        self.all += items
        self.all.sort(key=lambda item: (item.precedence, item.name))
        for name, count in Counter(item.name for item in self.all).items():
            if count > 1:
                raise ValueError(f"{count} items are called {name}: give them different keys")

    def loader_ranks(self) -> list[DataParallel]:
        """Returns each Loader's `DataParallel`, the object that knows its data-parallel rank."""
        objects = [item.value for item in self.all if type(item) is Item]
        found = (value for each in objects for value in getattr(each, "__dict__", {}).values())
        return [each for each in found if isinstance(each, DataParallel)]

    def encode(
        self,
        tensors: Collector | None = None,
        scopes: Any = None,
        only: Sequence[Item] | None = None,
    ) -> tuple[dict[str, Any], Collector]:
        """Returns all items as JSON data by name, together with a collector of their tensors.

        The collector is `tensors`, or a new one. `scopes` says which tensors are equal on all
        ranks. `only` names the items to encode, if not all.
        """
        tensors = tensors or Collector(*rank_and_world_size())
        optimizers = (item.value for item in self.all if isinstance(item, OpaqueOptimizer))
        scopes = without_random_rounding(scopes or {}, optimizers)
        items: dict[str, Any] = {}
        for item in self.all if only is None else only:
            tensors.adding_weights = isinstance(item, Module | OpaqueOptimizer)
            items[item.name] = {"kind": item.kind, "value": item.save(tensors, scopes)}
            items[item.name] |= {"optional": True} if item.optional else {}
        tensors.adding_weights = False
        return items, tensors

    def require_fit(self, saved: dict[str, Any], checkpoint: Checkpoint) -> None:
        """Raises `ValueError`, with a list of differences, if the saved items do not fit."""
        names = {item.name for item in self.all}
        extra = [name for name in saved if name not in names and not saved[name].get("optional")]
        found = [f"{name}: only in the checkpoint" for name in extra]
        for item in self.all:
            if item.name not in saved:
                found += [] if item.optional else [f"{item.name}: not in the checkpoint"]
            elif (kind := saved[item.name]["kind"]) != item.kind:
                found.append(f"{item.name}: {kind} in the checkpoint, {item.kind} now")
            else:
                found.extend(item.differences(saved[item.name]["value"]))
        if found:
            hidden = len(found) - _DIFFERENCES_SHOWN
            lines = found[:_DIFFERENCES_SHOWN] + ([f"and {hidden} more"] if hidden > 0 else [])
            raise ValueError(
                f"the checkpoint of step {checkpoint.step} at {checkpoint.url} does not fit this "
                "script. Undo the change, or start a new run under another checkpoint.path. What "
                "the run added to a model has to be built before laststep.join().\n  "
                + "\n  ".join(lines)
            )

    def _inner_optimizers(self) -> Iterator[Item]:
        """Yields an item for each optimizer that another item holds as an attribute."""
        held = held_objects(self.all)
        for item in self.all:
            attributes = None if isinstance(item, AttributesOnly) else attributes_of(item, held)
            for path, owner in attributes.graph().owners.items() if attributes else ():
                if isinstance(owner, torch.optim.Optimizer) and id(owner) not in held:
                    held.add(id(owner))
                    yield self._optional(join(item.name, path), owner)

    def _optional(self, name: str, optimizer: Any) -> Item:
        """Returns an item for an optimizer that the script did not pass to the State itself.

        The item gets a name that no other item has, and a checkpoint may lack it.
        """
        while any(name == item.name for item in self.all):
            name += "'"
        item = optimizer_item(name, optimizer, self.parameters)
        item.optional = True
        return item

    def _first_name(self, optimizer: Any) -> str:
        """Returns the alphabetically first name among the parameters that an optimizer trains."""
        known = self.parameters()
        trained = (id(each) for group in optimizer.param_groups for each in group["params"])
        return min((known[each][0] for each in trained if each in known), default="an item")


def _has_on_join(item: Item) -> bool:
    """Returns whether an item's object, such as a Loader, has an `on_join` method to be called."""
    return type(item) is Item and hasattr(item.value, "on_join")
