"""Saves and restores what an item's `state_dict` leaves out and the run has changed.

Each *slot* of the item, which is an attribute or an element at any depth, is compared with what the
script had built at `join`. A slot that the run has changed is saved. Any other slot comes from the
script again, so that an edit of the script takes effect.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from laststep._resume_check import findings
from laststep.torch._changes import gradients
from laststep.torch._changes.digests import (
    SCALARS,
    digest,
    generator_state,
    write_marks,
)
from laststep.torch._changes.edits import (
    command_digest,
    is_clock_reading,
    is_typed_by_user,
    summarize,
)
from laststep.torch._changes.object_graph import ObjectGraph, Slot, assign, is_data, tensors_in
from laststep.torch._changes.slots import (
    delete_slot,
    is_deleted,
    is_lazy_init_marker,
    is_missing,
    restore_slot,
)
from laststep.torch._checkpoint.collector import Collector, Scope, Scopes
from laststep.torch._checkpoint.restorer import Restorer
from laststep.torch._checkpoint.tensors import fits
from laststep.torch._checkpoint.values import encode
from laststep_common.formats.tensor_files import is_tensor

_ABSENT = "<absent>"
_EMPTY = ("None", "False", "[]", "{}")
"""The digests of empty values, which mark an attribute that the script fills on first use."""


@dataclass(frozen=True)
class SavedElsewhere:
    """Tells `Attributes` which parts of a State's item to skip, since other code handles them."""

    weights: bool = False
    """Whether a framework saves the item's parameters and persistent buffers."""
    values: bool = False
    """Whether the item is a dict or list that is saved whole, and is tracked only to find edits."""
    edits: bool = False
    """Whether the item is a scheduler, whose edits `Hyperparameters` applies."""
    names: frozenset[str] = frozenset()
    """The names of the attributes that belong to a framework, and are ignored."""


@dataclass
class _AsBuilt:
    """A snapshot of an item's attributes at `join`, before any checkpoint is loaded.

    A save compares the item with this snapshot to find what training has changed. The keys are
    dotted paths, such as `encoder.dropout.p`.
    """

    digests: dict[str, str]
    marks: dict[str, list[Any]]
    """The write counts and checksums of each attribute, which show writes that a digest misses."""
    scalars: dict[str, tuple[Any, Slot]] = field(repr=False)
    """The owner and the `Slot` of each attribute that holds a scalar or a tuple of scalars."""
    seeds: str
    """A digest of the global random number generators after the script had built the item."""
    command: str
    """A checksum of the script's arguments and of the files that they name."""
    clocks: set[str]
    """The paths of the attributes that hold a clock's reading, which is void on another machine."""
    held: set[str]
    """The paths of the attributes whose tensors are saved with some item's `state_dict`."""


class Attributes:
    """Saves and restores the attributes of one item of a State that its `state_dict` leaves out.

    `others` has the `id` of each object that the State saves as another item.
    """

    def __init__(
        self, name: str, root: Any, others: Container[int], covered: SavedElsewhere
    ) -> None:
        self._name, self._root, self._others, self._elsewhere = name, root, others, covered
        self._built: _AsBuilt | None = None
        self._expected: dict[str, str] = {}
        """The saved digest of each lazily set attribute, which a resume's first step should set."""
        self._markers: set[str] = set()
        """The flags, such as `initialized`, that a load skipped so that lazy set-up runs again."""
        self._step = 0

    def graph(self) -> ObjectGraph:
        """Returns a snapshot of the attributes and elements that can be reached from the item."""
        return ObjectGraph(self._root, self._others, self._elsewhere.names)

    def record_as_built(self, saved_elsewhere: Collector) -> None:
        """Takes a snapshot of the item's attributes, with which each later save compares them.

        Only the first call has an effect. Attributes whose tensors are in `saved_elsewhere` are
        left out, since some item's `state_dict` saves those.
        """
        if self._built:
            return
        graph = self.graph()
        slots = self._slots(graph)
        held = {path for path, slot in slots.items() if _is_held(slot.value, saved_elsewhere)}
        slots = {path: slot for path, slot in slots.items() if path not in held}
        self._built = _AsBuilt(
            {path: digest(slot.value) for path, slot in slots.items()},
            {path: _marks(slot.value) for path, slot in slots.items()},
            {
                path: (graph.owners[slot.owner], slot)
                for path, slot in slots.items()
                if type(slot.value) in SCALARS or _is_flat_tuple(slot.value)
            },
            _seeds(),
            command_digest(),
            {path for path, slot in slots.items() if is_clock_reading(slot.value)},
            held,
        )

    def save(self, tensors: Collector, scopes: Scopes) -> dict[str, Any]:
        """Returns, as JSON data, the item's attributes that have changed since `join`.

        The result also has unapplied gradients, and checksums of the values at `join`, by which a
        resume detects edits. `tensors` collects the save's tensors, and must already have those of
        the item's `state_dict`.
        """
        built = self._built
        assert built
        saved: dict[str, Any] = {"built": built.digests}
        saved |= {"seeds": built.seeds, "command": built.command}
        if self._elsewhere.values:
            return saved
        graph = self.graph()
        slots = {
            path: slot
            for path, slot in self._slots(graph).items()
            if not self._is_left_out(path, slot.value, graph, tensors)
        }
        changed: dict[str, str] = {}
        values: dict[str, Any] = {}
        for path, slot in slots.items():
            now, owner = digest(slot.value), graph.owners[slot.owner]
            if now != built.digests.get(path) or _marks(slot.value) != built.marks[path]:
                changed[path] = now
            # A module's constant may be a random draw that the next start would not repeat.
            is_constant = isinstance(owner, nn.Module) and not _is_weight(owner, slot.key)
            if path in changed or (is_constant and _is_float_tensor(slot.value)):
                scope = scopes.get(id(slot.value), Scope.OWN)
                values |= self._encode(path, slot, owner, tensors, scope)
        saved |= {"changed": changed, "values": values}
        saved["deleted"] = [path for path in built.scalars if is_deleted(path, graph)]
        saved["gradients"] = gradients.save(self._name, _parameters(graph), tensors)
        return saved

    def load(
        self, saved: dict[str, Any], tensors: Restorer, *, resuming: bool, edits: bool
    ) -> None:
        """Restores the attributes that `save` returned. Call it after the item's `load_state_dict`.

        `resuming` is false when the script itself loads a checkpoint, such as its best one.
        Training mode and gradients are then left alone. If `edits` is true, initial values that the
        user has edited since the checkpoint take effect.
        """
        graph, built = self.graph(), self._built
        assert built
        wanted = dict.fromkeys(saved.get("changed", ()))
        if resuming and self._elsewhere.weights:
            # A framework's hooks have run again by now, and may have changed what the run has
            # since changed back.
            for path in (built.scalars.keys() & graph.slots.keys()) - wanted.keys():
                slot, value = graph.slots[path], built.scalars[path][1].value
                if slot.value is not value and not isinstance(graph.owners[slot.owner], tuple):
                    assign(graph.owners[slot.owner], slot.key, value)
            graph = self.graph()
        if edits and not self._elsewhere.edits:
            wanted |= dict.fromkeys(self._apply_edits(saved, graph))
        values = saved.get("values", {})
        missing = [path for path in wanted if is_missing(path, values, graph)]
        self._markers = set()
        for path in wanted:
            entry = values.get(path)
            if entry is None or entry["owner"] not in graph.owners:
                continue
            if is_lazy_init_marker(entry, saved["built"].get(path), missing):
                self._markers.add(path)
            elif resuming or entry["key"] != "training":
                restore_slot(entry, graph, tensors)
        tensors.read()
        if resuming:
            for path in saved.get("deleted", ()):
                if path in graph.slots:
                    delete_slot(graph.owners[graph.slots[path].owner], graph.slots[path].key)
            gradients.load(saved.get("gradients", {}), _parameters(graph), tensors)

    def compare(self, saved: dict[str, Any], step: int) -> None:
        """Warns that the resume is not exact if an attribute lacks the value it had when saved.

        `saved` is the result of `save` at `step`. An attribute that the script sets on first use is
        left for `compare_after_first_step`.
        """
        graph, self._step, self._expected = self.graph(), step, {}
        slots, found = graph.slots | graph.weights, {}
        for path, before in saved.get("changed", {}).items():
            now = digest(slots[path].value) if path in slots else _ABSENT
            if now == before:
                continue
            was_empty = saved["built"].get(path, "None") in _EMPTY
            if not was_empty and path not in self._markers:
                found[path] = before, now
            elif not any(part.startswith("_") for part in path.split(".")):
                self._expected[path] = before
        self._note_differences(found)

    def compare_after_first_step(self) -> None:
        """Warns if an attribute that is set on first use has not regained its saved value.

        The load could not restore these attributes, so the first step after a resume has to.
        """
        expected, self._expected = self._expected, {}
        slots = self.graph().slots if expected else {}
        now = {path: digest(slots[path].value) if path in slots else _ABSENT for path in expected}
        self._note_differences({p: (was, now[p]) for p, was in expected.items() if now[p] != was})

    def _note_differences(self, found: dict[str, tuple[str, str]]) -> None:
        if found:
            changes = [f"{path} was {was}, and is {now}" for path, (was, now) in found.items()]
            findings.note_difference(
                self._name,
                self._step,
                f"the run changed what a checkpoint cannot hold: {summarize(changes)}. Build it "
                "before laststep.join(), and switch it by a number or flag that the item holds",
            )

    def _slots(self, graph: ObjectGraph) -> dict[str, Slot]:
        """Returns, by path, the attributes in `graph` to check for changes.

        They include parameters and persistent buffers, unless a framework such as Lightning saves
        those.
        """
        return graph.slots if self._elsewhere.weights else graph.slots | graph.weights

    def _is_left_out(self, path: str, value: Any, graph: ObjectGraph, tensors: Collector) -> bool:
        """Returns whether the attribute at `path` should not be saved, even if it has changed.

        That applies to a timestamp, which means nothing after a restart, and to tensors that are
        already in the save as part of a `state_dict`.
        """
        assert self._built
        if type(value) in SCALARS:
            return path in self._built.clocks and is_clock_reading(value)
        if path in self._built.held or path in graph.weights:
            return _is_held(value, tensors)
        if self._built.digests.get(path, "None") not in _EMPTY or not is_data(value):
            return False
        # A list of parameters that the script makes on first use must not come back as copies.
        found = list(tensors_in(value))
        return bool(found) and all(map(tensors.holds_as_weight, found))

    def _encode(
        self, path: str, slot: Slot, owner: Any, tensors: Collector, scope: Scope
    ) -> dict[str, Any]:
        """Converts one attribute to its JSON entry in a checkpoint, and returns `{path: entry}`.

        It returns `{}` if the value cannot be saved without pickle.
        """
        entry: dict[str, Any] = {"owner": slot.owner, "key": slot.key}
        value = slot.value
        if (state := generator_state(value)) is not None:
            value, entry["generator"] = state, True
        elif isinstance(value, enum.Enum):
            value, entry["member"] = value.name, True
        elif not is_data(value):
            return {}
        if any(isinstance(each, nn.Parameter) for each in tensors_in(value)):
            entry["parameters"] = True
        if isinstance(owner, nn.Module) and slot.key in owner._buffers:
            entry["persistent"] = slot.key not in owner._non_persistent_buffers_set
        return {path: entry | {"value": encode(value, f"{self._name}/{path}", tensors, scope)}}

    def _apply_edits(self, saved: dict[str, Any], graph: ObjectGraph) -> list[str]:
        """Picks the value of each attribute whose initial value has changed since the checkpoint.

        The script's new value is used, unless training had changed the attribute, or the new value
        may be a random draw, an id or a time. The choices are logged. It returns the paths of the
        randomly initialized tensors, which the caller has to load from the checkpoint.
        """
        built = self._built
        assert built
        notes, restored = [], []
        command_changed = saved.get("command") != built.command
        for path, new in built.digests.items():
            old = saved["built"].get(path)
            owner, slot = built.scalars.get(path, (None, None))
            is_new_key = old is None and isinstance(owner, dict) and path not in graph.slots
            if is_new_key and slot and self._elsewhere.values:
                assign(owner, slot.key, slot.value)  # the load has dropped it
            if old in (None, new) or path in built.clocks:
                continue
            is_typed = slot and is_typed_by_user(
                slot.value, slot.key, command_changed=command_changed
            )
            now = digest(graph.slots[path].value) if path in graph.slots else new
            change = f"{path} from {old} to {new}"
            if path in saved.get("changed", ()) or now not in (old, new):
                if is_typed:
                    notes.append(f"{change}, but that is a start value, and the run's goes on")
            elif self._is_random(path, saved, graph):
                restored.append(path)
                notes.append(f"{change}, but from other seeds, so the checkpoint's is kept")
            elif now == new:
                notes.append(change)
            elif slot and is_typed:
                assign(graph.owners[slot.owner], slot.key, slot.value)
                notes.append(change)
            else:
                notes.append(f"{change}, but not as a setting, so the checkpoint's is kept")
        if notes:
            findings.note_edit(self._name, f"the script changed {summarize(notes)}")
        return restored

    def _is_random(self, path: str, saved: dict[str, Any], graph: ObjectGraph) -> bool:
        """Returns whether the tensor at `path` may differ only because the random seed does.

        An example is a fixed random projection that a module draws in its constructor. `saved` is
        the result of `save`.
        """
        assert self._built
        node = saved.get("values", {}).get(path, {}).get("value")
        if node is None or saved["seeds"] == self._built.seeds or path not in graph.slots:
            return False
        value = graph.slots[path].value
        if isinstance(value, torch.Tensor) and value.is_sparse:
            return isinstance(node, dict) and "$sparse" in node
        return is_tensor(node) and fits(node, value)


def _parameters(graph: ObjectGraph) -> dict[str, Any]:
    """Returns, by path, the tensors in `graph` whose gradients may have to be saved.

    Those are all parameters, and any other leaf tensor that has a `.grad`.
    """
    if isinstance(root := graph.owners[""], torch.Tensor):
        return {"": root} if root.is_leaf else {}
    slots = (graph.weights | graph.slots).items()
    return {
        path: value
        for path, (_, _, value) in slots
        if isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None
    } | {path: each for path, each in graph.owners.items() if isinstance(each, nn.Parameter)}


def _is_held(value: Any, tensors: Collector) -> bool:
    """Returns whether `value` contains tensors, and the collector `tensors` has all of them."""
    found = list(tensors_in(value)) if type(value) not in SCALARS and is_data(value) else []
    return bool(found) and all(map(tensors.holds, found))


def _is_weight(module: nn.Module, key: Any) -> bool:
    """Returns whether `key` names a parameter or a persistent buffer of `module`."""
    lasting = key in module._buffers and key not in module._non_persistent_buffers_set
    return lasting or key in module._parameters


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _is_flat_tuple(value: Any) -> bool:
    return type(value) is tuple and SCALARS.issuperset(map(type, value))


def _marks(value: Any) -> list[Any]:
    """Returns numbers that change when a tensor, array or container is modified in place.

    The list is empty for a scalar, and for an object that a checkpoint cannot hold.
    """
    return write_marks(value) if type(value) not in SCALARS and is_data(value) else []


def _seeds() -> str:
    """Returns a checksum of the global random state, which shows if two starts had other seeds.

    It covers torch's CPU generator, and NumPy's if that has been drawn from.
    """
    states = [torch.get_rng_state()]
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)["state"]
        # An unused generator, whose position is the end of its 624 words, is left out: the system
        # may have seeded it, and then it differs at every start.
        states += [state] if state.get("pos", 0) < 623 else []
    return digest(states)
