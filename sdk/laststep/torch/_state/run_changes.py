"""Saves the changes to a State's objects that no `state_dict` holds, and applies a user's edits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from laststep._resume_check import findings
from laststep.torch._changes.attributes import Attributes, SavedElsewhere
from laststep.torch._changes.digests import digest
from laststep.torch._changes.hyperparameters import Hyperparameters
from laststep.torch._changes.object_graph import ObjectGraph
from laststep.torch._changes.schedules import is_scheduler
from laststep.torch._checkpoint.collector import Collector, Scopes
from laststep.torch._checkpoint.restorer import Restorer
from laststep.torch._state.items import (
    AttributesOf,
    AttributesOnly,
    Container,
    Generator,
    Item,
    Module,
    Scheduler,
)
from laststep.torch._state.optimizers import OpaqueOptimizer, ZeroOptimizer

_SAMPLED = 8


def attributes_of(item: Item, others: set[int]) -> Attributes | None:
    """Returns the `Attributes` that saves what an item's `state_dict` leaves out, if it needs one.

    Loaders, random number generators and ZeRO optimizers get `None`. `others` has the `id` of each
    object that is saved as another item.
    """
    value = item.value
    if isinstance(value, AttributesOf):
        return value.attributes or Attributes(item.name, value.value, others, value.covered)
    # A loader's attributes describe iterators, which only its own load_state_dict can make again.
    is_loader = type(item) is Item and (hasattr(value, "__iter__") or hasattr(value, "on_join"))
    if is_loader or isinstance(item, Generator | ZeroOptimizer):
        return None
    covered = SavedElsewhere(values=isinstance(item, Container), edits=isinstance(item, Scheduler))
    return Attributes(item.name, value, others, item.saved_elsewhere or covered)


def held_objects(items: Iterable[Item]) -> set[int]:
    """Returns the `id` of each item's object, and of each submodule of those objects."""
    values = [
        each.value.value if isinstance(each, AttributesOnly) else each.value for each in items
    ]
    modules = [each for each in values if isinstance(each, torch.nn.Module)]
    return {id(each) for each in values} | {id(part) for m in modules for part in m.modules()}


class RunChanges:
    """Saves and restores what training changes in a State's items outside their `state_dict`.

    Examples are attributes and `requires_grad` flags. It finds them by comparison with a snapshot
    that it takes when it is created, which also shows a resume what the user has edited.
    """

    def __init__(self, items: list[Item], held: Collector) -> None:
        self._items = items
        others = held_objects(items)
        found = {item.name: attributes_of(item, others) for item in items}
        self._attributes = {name: each for name, each in found.items() if each}
        for item in items:
            item.record_as_built()
        for each in self._attributes.values():
            each.record_as_built(held)
        self._hyperparameters = dict(self._find_hyperparameters())
        self._built = {item.name: _samples(item) for item in items if isinstance(item, Module)}

    def reached(self) -> set[int]:
        """Returns the `id` of every object that can be reached from the items."""
        return {each for graph in self.graphs(self._items) for each in graph.reached}

    def holds_parameters(self, name: str) -> bool:
        """Returns whether the item called `name` holds a module's parameters at any depth."""
        owners = self._attributes[name].graph().owners if name in self._attributes else {}
        return any(isinstance(each, torch.nn.Parameter) for each in owners.values())

    def save(
        self, tensors: Collector, scopes: Scopes, only: Sequence[Item] | None = None
    ) -> dict[str, Any]:
        """Returns, by item name, the JSON data that a checkpoint holds beside each `state_dict`.

        That includes changed attributes, initial hyperparameters, and checksums to verify a load.
        The collector `tensors` must already have the tensors of each `state_dict`. `only` names the
        items to save, if not all.
        """
        records = {}
        for item in self._items if only is None else only:
            records[item.name] = record = item.metadata() | {"samples": _samples(item)}
            if item.name in self._built:
                record["changed"] = record["samples"] != self._built[item.name]
            if attributes := self._attributes.get(item.name):
                record["attributes"] = attributes.save(tensors, scopes)
            record |= self.hyperparameters(item.name)
        return records

    def hyperparameters(self, name: str) -> dict[str, Any]:
        """Returns the entry of an item's record for its hyperparameters, if it has any."""
        found = self._hyperparameters.get(name)
        return {"hyperparameters": found.describe()} if found else {}

    def load(
        self, records: Mapping[str, Any], tensors: Restorer, *, resuming: bool, edits: bool
    ) -> None:
        """Restores the attributes that no `state_dict` holds, from `records`, a result of `save`.

        Call it after each item's `load_state_dict`. `Attributes.load` explains the two flags.
        """
        for name, saved in self._saved_attributes(records):
            self._attributes[name].load(saved, tensors, resuming=resuming, edits=edits)

    def compare(self, records: Mapping[str, Any], step: int) -> None:
        """Warns that the resume is not exact if a loaded item differs from what was saved.

        `records` is the result of `save` at `step`. It checks the changed attributes, and a sample
        of each item's tensors.
        """
        for name, saved in self._saved_attributes(records):
            self._attributes[name].compare(saved, step)
        for item in self._items:
            before, now = records.get(item.name, {}).get("samples", []), _samples(item)
            if _shapes(before) == _shapes(now) and sorted(before) != sorted(now):
                findings.note_difference(
                    item.name,
                    step,
                    "its load_state_dict() did not bring back what was saved. Make it restore "
                    "every tensor that its state_dict() returns",
                )

    def compare_after_first_step(self) -> None:
        """Reports the attributes that the first step should have created again, and has not."""
        for each in self._attributes.values():
            each.compare_after_first_step()

    def apply_edits(self, records: Mapping[str, Any]) -> None:
        """Applies the optimizer and scheduler settings that the user has edited since a checkpoint.

        `records` is the result of `save` in that checkpoint.
        """
        for name, hyperparameters in self._hyperparameters.items():
            hyperparameters.apply_edits(records.get(name, {}).get("hyperparameters"))

    def graphs(self, items: Iterable[Item]) -> Iterator[ObjectGraph]:
        """Yields what can be reached from each of these items whose attributes are saved."""
        return (each.graph() for item in items if (each := self._attributes.get(item.name)))

    def _saved_attributes(self, records: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name in self._attributes:
            if saved := records.get(name, {}).get("attributes"):
                yield name, saved

    def _find_hyperparameters(self) -> Iterator[tuple[str, Hyperparameters]]:
        """Yields each optimizer's name, with a `Hyperparameters` for it and for its schedulers."""
        graphs = self.graphs(self._items)
        owners = {id(each): each for graph in graphs for each in graph.owners.values()}
        schedulers = [each for each in owners.values() if is_scheduler(each)]
        seen = set()
        for item in self._items:
            # A wrapper shares its groups with the optimizer inside it.
            if isinstance(item, OpaqueOptimizer) and (key := _first_group(item.value)) not in seen:
                seen.add(key)
                own = [s for s in schedulers if _first_group(vars(s).get("optimizer")) == key]
                yield item.name, Hyperparameters(item.name, item.value, own)


def _first_group(optimizer: Any) -> int:
    """Returns a key that is equal for an optimizer and for any object that wraps it.

    The key is the `id` of the first parameter group, which they share.
    """
    return id(next(iter(getattr(optimizer, "param_groups", ())), optimizer))


def _samples(item: Item) -> list[str]:
    """Returns checksums of a few of an item's tensors, to detect a change or a faulty load.

    It takes only a few because each one waits for the GPU.
    """
    # An optimizer's tensors are loaded by name, so their order may change. The checksums of the
    # files cover them.
    tensors = [] if isinstance(item, OpaqueOptimizer) else list(item.tensors())
    return [digest(each) for each in tensors[:: len(tensors) // _SAMPLED + 1]]


def _shapes(samples: list[str]) -> list[str]:
    """Returns the part of each tensor digest that gives the shape, without the checksum."""
    return [each.rpartition(" ")[0] for each in samples]
