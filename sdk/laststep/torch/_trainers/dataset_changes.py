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
    """A record of how a list or array was shuffled in place: the old index of each element."""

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
        """Starts to watch the datasets, transforms and samplers of `loaders` for changes.

        They replace the objects that were watched before. One that was already watched is still
        compared with how it was at first.
        """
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
        """Takes the present state of the datasets, transforms and samplers as their original state.

        Only what changes after this call is then saved.
        """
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
        """Wraps the loading of a batch, so that the dataset attributes it changes are not saved.

        Such an attribute holds a cache or an open file, for example, and not a change by a hook.
        """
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
        """Returns all that a trainer's hooks have changed in datasets, transforms and samplers.

        That is the attributes that were assigned, and the lists and index arrays that were shuffled
        or resized in place. Each key is the path to an object and the name of its attribute.
        """
        changed = self.assignments()
        for key in self._sequences.keys() - changed.keys() - self._set_by_loading:
            built, now = self._sequences[key], self._as_built[key[0]][key[1]]
            if len(now) != len(built):
                changed[key] = _Elements(list(now))
            elif (positions := _positions(built, now)) is not None:
                changed[key] = _Order(positions)
        return {key: list(v) if type(v) is list else v for key, v in changed.items()}

    def scalars(self) -> dict[Key, Any]:
        """Returns the numbers, flags and strings that a trainer's hooks have set on datasets.

        Transforms and samplers are included. An example is an image size that a callback raises.
        """
        return {key: value for key, value in self.assignments().items() if type(value) in _SCALARS}

    def set_scalars(self, scalars: Mapping[Key, Any]) -> None:
        """Rolls back the number, flag and string attributes of datasets, transforms and samplers.

        The argument is an earlier result of `self.scalars()`. An attribute that has been changed
        only since then gets its original value back.
        """
        for path, name in self.scalars():
            if type(self._as_built[path].get(name)) in _SCALARS:
                self._revert(path, name)
        self.assign(scalars)

    def undo(self) -> None:
        """Reverts what a trainer's hooks have changed in the datasets, transforms and samplers."""
        for (path, name), value in self.changes().items():
            if isinstance(value, _Order | _Elements):
                self._as_built[path][name][:] = self._sequences[path, name]
            else:
                self._revert(path, name)

    def _revert(self, path: str, name: str) -> None:
        """Gives an attribute the value that it was built with, or else its class's default.

        An attribute that had neither stays, because the code that loads a batch may need it.
        """
        owner = self._owners[path]
        if name in self._as_built[path]:
            vars(owner)[name] = self._as_built[path][name]
        elif hasattr(type(owner), name):
            del vars(owner)[name]

    def assign(self, changes: Mapping[Key, Any]) -> None:
        """Applies changes to the datasets, transforms and samplers.

        The argument is an earlier result of `self.changes()`.
        """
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
        """Applies a checkpoint's changes to the datasets, transforms and samplers.

        `packed` is a result of `pack`, and its pickled values are loaded only if `unpickle` is set.
        The result names the attributes that could not be restored.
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
    """Converts the changes to datasets, transforms and samplers into data for a checkpoint.

    `changes` is a result of `DatasetChanges.changes`, and `DatasetChanges.restore` reads it back.
    """
    return {key: _packed(value) for key, value in changes.items()}


def _packed(value: Any) -> tuple[str, Any]:
    """Converts the new value of a dataset's attribute into a tag and data for a checkpoint.

    The tag, such as "scalar" or "pickle", says how to read the data. It is "lost" for a value that
    cannot be saved.
    """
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
    """Returns the permutation that turns the list or array `built` into `now`, if it was shuffled.

    Entry `i` is the index in `built` of `now[i]`. The result is `None` if nothing has changed, or
    if the elements themselves differ, which most likely means a cache that is not to be saved.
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
