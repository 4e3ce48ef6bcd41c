"""Keeps what hooks assign to datasets, transforms and samplers, such as an epoch or an image size.

Those hooks have run before the checkpoint and do not run again. What an object assigns to itself
while it loads a batch, such as an open file or a cache, is left out.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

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
_SCALARS = (type(None), bool, int, float, str)
_MISSING = object()
Key = tuple[str, str]
"""The path to an object, and the name of one of its attributes."""


class DatasetChanges:
    """Follows the attributes of the objects that some loaders are made of."""

    def __init__(self) -> None:
        self._owners: dict[str, Any] = {}
        self._as_built: dict[str, dict[str, Any]] = {}
        self._set_by_loading: set[Key] = set()

    def follow(self, loaders: list[Any]) -> None:
        """Follow these loaders. Objects that the earlier ones had too keep their history."""
        earlier, self._owners = self._owners, {}
        queue = [(str(number), loader) for number, loader in enumerate(loaders)]
        for path, owner in queue:  # grows as it is read
            if len(queue) < _MAX_OWNERS:
                queue += _parts_of(path, owner)
            if "/" in path and isinstance(getattr(owner, "__dict__", None), dict):
                self._owners[path] = owner
                if earlier.get(path) is not owner:
                    self._as_built[path] = dict(vars(owner))

    def forget_changes(self) -> None:
        """Take the objects as they are now for the way in which every attempt finds them."""
        self._as_built = self._snapshot()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Leave out whatever is assigned within this block."""
        before = self._snapshot()
        try:
            yield
        finally:
            self._set_by_loading |= self._changed_since(before).keys()

    def changes(self) -> dict[Key, Any]:
        """Return the attributes that hooks have assigned."""
        changed = self._changed_since(self._as_built)
        return {key: value for key, value in changed.items() if key not in self._set_by_loading}

    def restore(self, packed: Mapping[Key, Any], unpickle: bool) -> list[str]:
        """Assign what `pack` returned. Returns the names of attributes that could not be kept."""
        lost = []
        for (path, name), (kind, value) in packed.items():
            if path not in self._owners:
                continue
            if kind == "scalar" or (kind == "pickle" and unpickle):
                vars(self._owners[path])[name] = value if kind == "scalar" else pickle.loads(value)
            else:
                lost.append(f"{type(self._owners[path]).__name__}.{name}")
        return lost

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
    """Return `changes` as data that a checkpoint can hold."""
    return {key: _packed(value) for key, value in changes.items()}


def _packed(value: Any) -> tuple[str, Any]:
    if type(value) in _SCALARS:
        return "scalar", value
    # A copy of the model that is being trained would not follow its training.
    if not (isinstance(value, nn.Module) and any(p.requires_grad for p in value.parameters())):
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            return "pickle", pickle.dumps(value)
    return "lost", None


def _parts_of(path: str, owner: Any) -> list[tuple[str, Any]]:
    if isinstance(owner, list | tuple):
        is_data = path.endswith("/dataset")
        return (
            [] if is_data else [(f"{path}/{i}", one) for i, one in enumerate(owner[:_MAX_OWNERS])]
        )
    attributes = getattr(owner, "__dict__", {})
    return [(f"{path}/{name}", attributes[name]) for name in _PARTS if name in attributes]


def _same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(now) in _SCALARS and before == now)
