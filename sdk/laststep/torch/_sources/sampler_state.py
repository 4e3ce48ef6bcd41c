"""Saves the counters and orders that a DataLoader's samplers keep from one epoch to the next."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from laststep.torch._sources.dataset_state import stream_parts


class SamplerState:
    """Tracks the integers and index lists in a DataLoader's samplers and its `IterableDataset`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        is_stream = isinstance(loader.dataset, IterableDataset)
        self._streams = stream_parts(loader.dataset) if is_stream else {}
        self._as_built = self._attributes()
        self._built_names = {
            (path, name) for path, owner in self._owners().items() for name in vars(owner)
        }

    def changed(self) -> dict[tuple[str, str], Any]:
        """Returns the samplers' counters and index lists that have changed since tracking began.

        Each key is the path to a sampler or an `IterableDataset`, and the name of its attribute.
        """
        built, now = self._as_built, self._attributes()
        edited = {key: now[key] for key in built if key in now and not _equal(built[key], now[key])}
        return edited | self._added_counters()

    def changed_counters(self) -> dict[tuple[str, str], int]:
        """Returns the integers among the results of `changed`, without comparing any index list."""
        owners = self._owners()
        edited = {
            (path, name): now
            for (path, name), built in self._as_built.items()
            if type(now := getattr(owners.get(path), "__dict__", {}).get(name)) is int
            if not _equal(built, now)
        }
        return edited | self._added_counters()

    def restore(self, changed: Mapping[tuple[str, str], Any]) -> None:
        """Sets the samplers' counters and index lists to an earlier result of `self.changed()`.

        Those that the result does not mention get their original values back.
        """
        owners = self._owners()
        # An `iter()` whose batches were discarded may have changed others.
        for path, name in self._added_counters():
            del vars(owners[path])[name]
        for (path, name), value in (self._as_built | dict(changed)).items():
            if path in owners and not _equal(vars(owners[path]).get(name), value):
                vars(owners[path])[name] = _copied(value)

    def _added_counters(self) -> dict[tuple[str, str], int]:
        """Returns the integer attributes that the samplers did not have when tracking began.

        `self.epoch += 1` creates such an attribute if `epoch` was only a default in the class.
        """
        return {
            (path, name): value
            for path, owner in self._owners().items()
            for name, value in vars(owner).items()
            if type(value) is int and (path, name) not in self._built_names
        }

    def _owners(self) -> dict[str, Any]:
        """Returns the samplers and any `IterableDataset`, which may keep state between epochs."""
        found = {f"dataset{path}": part for path, part in self._streams.items()}
        path, sampler = "sampler", self._loader._index_sampler
        while sampler is not None and not any(sampler is each for each in found.values()):
            found[path] = sampler
            # Lightning's DistributedSamplerWrapper keeps the script's sampler in its `dataset`.
            inner = getattr(getattr(sampler, "dataset", None), "_sampler", None)
            for name in ("sampler", "batch_sampler"):
                inner = getattr(sampler, name, None) if inner is None else inner
            path, sampler = f"{path}/sampler", inner
        return {path: each for path, each in found.items() if hasattr(each, "__dict__")}

    def _attributes(self) -> dict[tuple[str, str], Any]:
        """Returns copies of the integers and index lists in the samplers and `IterableDataset`."""
        return {
            (path, name): _copied(value)
            for path, owner in self._owners().items()
            for name, value in vars(owner).items()
            if _is_order(value) and name not in ("dataset", "data_source")
        }


def _is_order(value: Any) -> bool:
    """Returns whether a sampler's attribute may decide the data's order, and so must be saved.

    That is so for an integer, a vector of integers, and a list of indices or strings.
    """
    if isinstance(value, list):
        return not value or type(value[0]) is str or _is_order(value[0])
    is_array = isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"
    return type(value) is int or (is_array and value.ndim == 1 and "int" in str(value.dtype))


def _copied(value: Any) -> Any:
    """Returns a copy of an integer, an array, a tensor or a nested list of indices."""
    if isinstance(value, list):
        is_flat = not value or type(value[0]) in (int, str)
        return list(value) if is_flat else [_copied(each) for each in value]
    return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def _equal(one: Any, other: Any) -> bool:
    """Returns whether two counters, arrays or nested lists of indices are equal."""
    if type(one) is not type(other):
        return False
    if isinstance(one, list) and one and type(one[0]) not in (int, str):
        return len(one) == len(other) and all(map(_equal, one, other))
    if hasattr(one, "shape"):
        return one.shape == other.shape and bool((one == other).all())
    return bool(one == other)
