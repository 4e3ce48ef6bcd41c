"""Saves what a trainer's hooks do to datasets, transforms and samplers, such as resize images.

Those hooks have run before the checkpoint and do not run again. They may assign an attribute, add
to a list, or shuffle a dataset's list or array of indices in place. What an object assigns to
itself while it loads a batch, such as an open file or a cache, is left out.
"""

from __future__ import annotations

import contextlib
import operator
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset

from laststep.torch._changes.digests import generator_state

_PARTS = (
    "dataset",
    "datasets",
    "transform",
    "transforms",
    "collate_fn",
    "batch_sampler",
    "sampler",
)
_MAX_OWNERS = 64
_MAX_VECTOR_BYTES = 256 << 20
_SCALARS = (type(None), bool, int, float, str)
_MISSING = object()
Key = tuple[str, str]
"""The path to an object, and the name of one of its attributes."""


@dataclass(frozen=True)
class _Order:
    """A shuffle in place, given as the former index of each element of the sequence."""

    positions: Any


@dataclass(frozen=True)
class _Elements:
    """The new content of a list that was made longer or shorter in place."""

    elements: list[Any]


class DatasetChanges:
    """Tracks changes to the attributes of some loaders' datasets, transforms and samplers.

    Without `with_generators`, attributes that hold random number generators are left out.
    """

    def __init__(self, with_generators: bool = True) -> None:
        self._with_generators = with_generators
        self._sequences: dict[Key, Any] = {}
        """A copy of each list or index array of a dataset, as it was built."""
        self._owners: dict[str, Any] = {}
        self._as_built: dict[str, dict[str, Any]] = {}
        self._set_by_loading: set[Key] = set()

    def follow(self, loaders: list[Any]) -> None:
        """Tracks these loaders from now on. Objects that were tracked before keep their history."""
        earlier, self._owners = self._owners, {}
        queue = [(str(number), loader) for number, loader in enumerate(loaders)]
        for path, owner in queue:  # grows as it is read
            if len(queue) < _MAX_OWNERS:
                queue += _parts_of(path, owner)
            if "/" in path and isinstance(getattr(owner, "__dict__", None), dict):
                self._owners[path] = owner
                if earlier.get(path) is not owner:
                    self._note_as_built(path)

    def forget_changes(self) -> None:
        """Records the datasets, transforms and samplers as they are now, as if newly built."""
        for path in self._owners:
            self._note_as_built(path)

    def _note_as_built(self, path: str) -> None:
        owner = self._owners[path]
        self._as_built[path] = dict(vars(owner))
        self._sequences = {key: each for key, each in self._sequences.items() if key[0] != path}
        # `TrackedLoader` follows the sequences of streams and samplers.
        if "sampler" not in path and not isinstance(owner, IterableDataset):
            sequences = (pair for pair in vars(owner).items() if _may_be_shuffled(pair[1]))
            self._sequences |= {(path, name): value.copy() for name, value in sequences}

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Runs a block that loads a batch, and leaves the attributes that it changes unsaved."""
        before, lengths = self._snapshot(), self._lengths()
        try:
            yield
        finally:
            self._set_by_loading |= self._changed_since(before).keys()
            self._set_by_loading |= {key for key, _ in self._lengths().items() - lengths.items()}

    def assignments(self) -> dict[Key, Any]:
        """Returns what a trainer's hooks have assigned to datasets, transforms and samplers.

        It is cheap enough to call for each batch.
        """
        return {
            key: value
            for key, value in self._changed_since(self._as_built).items()
            if key not in self._set_by_loading
            if self._with_generators or generator_state(value) is None
        }

    def changes(self) -> dict[Key, Any]:
        """Returns the attributes that hooks have assigned, and the sequences changed in place."""
        changed = self.assignments()
        for key in self._sequences.keys() - changed.keys() - self._set_by_loading:
            built, now = self._sequences[key], self._as_built[key[0]][key[1]]
            if len(now) != len(built):
                changed[key] = _Elements(list(now))
            elif (positions := _positions(built, now)) is not None:
                changed[key] = _Order(positions)
        return {key: list(v) if type(v) is list else v for key, v in changed.items()}

    def scalars(self) -> dict[Key, Any]:
        """Returns the numbers, flags and strings that hooks have assigned."""
        return {key: value for key, value in self.assignments().items() if type(value) in _SCALARS}

    def set_scalars(self, scalars: Mapping[Key, Any]) -> None:
        """Resets the assigned numbers, flags and strings to what `scalars` once returned."""
        built = {(path, name): self._as_built[path].get(name) for path, name in self.scalars()}
        self.assign({k: v for k, v in built.items() if type(v) in _SCALARS} | dict(scalars))

    def undo(self) -> None:
        """Gives back to each attribute that hooks have changed the value that it was built with."""
        for (path, name), value in self.changes().items():
            if isinstance(value, _Order | _Elements):
                self._as_built[path][name][:] = self._sequences[path, name]
            elif name in self._as_built[path]:
                vars(self._owners[path])[name] = self._as_built[path][name]

    def assign(self, changes: Mapping[Key, Any]) -> None:
        """Makes the changes that `changes` returned in the datasets, transforms and samplers."""
        for (path, name), value in changes.items():
            if path not in self._owners:
                continue
            elements, sequence = self._sequences.get((path, name)), self._as_built[path].get(name)
            if isinstance(value, _Elements):
                vars(self._owners[path])[name][:] = value.elements  # others may refer to the list
            elif not isinstance(value, _Order):
                vars(self._owners[path])[name] = value
            elif (
                elements is not None
                and sequence is not None
                and len(elements) == len(value.positions)
            ):
                order, is_list = value.positions.tolist(), type(elements) is list
                sequence[:] = [elements[i] for i in order] if is_list else elements[order]

    def restore(self, packed: Mapping[Key, Any], unpickle: bool) -> list[str]:
        """Applies the changes that `pack` stored, and returns the attributes that are lost.

        Values that were pickled count as lost unless `unpickle` is set.
        """
        lost = []
        for (path, name), (kind, value) in packed.items():
            if path not in self._owners:
                continue
            if kind in ("scalar", "order"):
                self.assign({(path, name): _Order(value) if kind == "order" else value})
            elif kind in ("pickle", "members") and unpickle:
                loaded = pickle.loads(value)
                self.assign({(path, name): _Elements(loaded) if kind == "members" else loaded})
            elif (path, name) not in self.assignments():  # unless a hook has just made it again
                lost.append(f"{type(self._owners[path]).__name__}.{name}")
        return lost

    def _lengths(self) -> dict[Key, int]:
        return {(path, name): len(self._as_built[path][name]) for path, name in self._sequences}

    def _snapshot(self) -> dict[str, dict[str, Any]]:
        return {path: dict(vars(owner)) for path, owner in self._owners.items()}

    def _changed_since(self, snapshot: Mapping[str, Mapping[str, Any]]) -> dict[Key, Any]:
        return {
            (path, name): value
            for path, owner in self._owners.items()
            for name, value in vars(owner).items()
            if not _same(snapshot[path].get(name, _MISSING), value)
        }


def pack(changes: Mapping[Key, Any]) -> dict[Key, tuple[str, Any]]:
    """Returns a result of `DatasetChanges.changes` as data that a checkpoint can hold."""
    return {key: _packed(value) for key, value in changes.items()}


def _packed(value: Any) -> tuple[str, Any]:
    """Returns a changed value's kind and its storable form, which is a pickle if need be."""
    if type(value) in _SCALARS:
        return "scalar", value
    if isinstance(value, _Order):
        return "order", torch.from_numpy(value.positions)
    # A copy of the model that is being trained would not follow its training.
    if not (isinstance(value, nn.Module) and any(p.requires_grad for p in value.parameters())):
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            if isinstance(value, _Elements):
                return "members", pickle.dumps(value.elements)
            return "pickle", pickle.dumps(value)
    return "lost", None


def _may_be_shuffled(value: Any) -> bool:
    """Returns whether `value` is a list, or a vector that could hold indices."""
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind == "i" and value.nbytes <= _MAX_VECTOR_BYTES
    return type(value) is list


def _positions(built: Any, now: Any) -> Any:
    """Returns the index in `built` of each element of `now`, or `None` unless it was shuffled.

    Other changes in place are most likely those of a cache, which is not to be saved.
    """
    if type(built) is list:
        if all(map(operator.is_, built, now)):
            return None
        built, now = (np.fromiter(map(id, each), np.uint64, len(each)) for each in (built, now))
    elif np.array_equal(built, now):
        return None
    positions = np.empty(len(now), np.int64)
    positions[np.argsort(now)] = np.argsort(built)
    return positions if np.array_equal(built[positions], now) else None


def _parts_of(path: str, owner: Any) -> list[tuple[str, Any]]:
    """Returns the datasets, transforms and samplers directly inside `owner`, with their paths."""
    if isinstance(owner, list | tuple):
        is_data = path.endswith("/dataset")
        return (
            [] if is_data else [(f"{path}/{i}", one) for i, one in enumerate(owner[:_MAX_OWNERS])]
        )
    attributes = getattr(owner, "__dict__", {})
    return [(f"{path}/{name}", attributes[name]) for name in _PARTS if name in attributes]


def _same(before: Any, now: Any) -> bool:
    """Returns whether two values are the same object, or are equal scalars."""
    return before is now or (type(before) is type(now) and type(now) in _SCALARS and before == now)
