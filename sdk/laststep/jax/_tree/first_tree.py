"""Decides which of the script's initial arrays a resume may overwrite in place, to save memory.

An initial array is the one that a leaf of the pytree had at `join`. The script's variables usually
still refer to these, so loading into new arrays would hold the model twice. But a script may keep
its initial weights on purpose, as a reference model. So each save records what has become of each
initial array, which is called its *fate*, and the resume goes by that.

| Fate | In the run that saved, the initial array was | The resume |
|---|---|---|
| `leaf` | still in the pytree, as frozen weights are | overwrites it |
| `gone` | donated or dropped | overwrites it |
| `kept` | held outside the pytree, or copied after `join` | leaves it; that run held both too |
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from laststep.jax._rank_files import Entry
from laststep.jax._tree import leaves as _leaves

MAX_KEY_SIZE = 4
"""The number of elements in the largest raw random key."""


class Identities:
    """Remembers which array object each leaf of a pytree was, without keeping the arrays alive."""

    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self._arrays = {
            name: weakref.ref(leaf)
            for name, leaf in leaves.items()
            if isinstance(leaf, jax.Array | np.ndarray)
        }

    def names(self) -> Iterable[str]:
        """Returns the names of the leaves whose arrays were recorded."""
        return self._arrays.keys()

    def get(self, name: str) -> Any:
        """Returns the array recorded for the leaf `name`, or `None` if there is none any more."""
        return self._arrays[name]() if name in self._arrays else None


class FirstTree:
    """Tracks what becomes of the arrays that the tree held at `join`."""

    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self._first = Identities(leaves)
        self._donated: set[str] = set()
        self._made_after_join: list[weakref.ref[Any]] = []

    def note_donated(self, names: Iterable[str]) -> None:
        """Records the names of the leaves whose initial arrays the first step has donated."""
        self._donated.update(names)

    def note_made_after_join(self, arrays: Iterable[Any]) -> None:
        """Remembers the `arrays` that the script has made since `join`, outside the pytree.

        One with the shape of a leaf may be a copy of that leaf's initial value, which a resume must
        then not overwrite before the script copies it again.
        """
        self._made_after_join = [weakref.ref(array) for array in arrays]

    def fates(self, leaves: Mapping[str, Any]) -> dict[str, str]:
        """Returns, for each leaf of the pytree, what has become of the array that it had at `join`.

        The answer is `leaf` if the pytree still holds that array, `kept` if the script holds it or
        a copy elsewhere, and otherwise `gone`.
        """
        lasting = (ref() for ref in self._made_after_join)
        copied = {array.shape for array in lasting if array is not None and not is_deleted(array)}
        fates = {}
        for name, leaf in leaves.items():
            first = self._first.get(name)
            is_alive = first is not None and not is_deleted(first) and name not in self._donated
            if first is leaf:
                fates[name] = "leaf"
            else:
                fates[name] = "kept" if is_alive or np.shape(leaf) in copied else "gone"
        return fates

    def to_fill(
        self, leaves: Mapping[str, Any], saved: Mapping[str, Entry], resuming: bool
    ) -> dict[str, Any]:
        """Returns the script's initial arrays that a load may overwrite in place, by leaf name.

        `saved` has the checkpoint's description of each leaf. Unless the load is `resuming`, no
        `jax.Array` is chosen: a script that loads `job.best` may still use its last step's arrays.
        """
        names_of: dict[int, list[str]] = {}
        for name, leaf in leaves.items():
            if leaf is self._first.get(name):
                names_of.setdefault(id(leaf), []).append(name)
        chosen = {}
        for names in names_of.values():  # several, if leaves are one array
            array, fates = leaves[names[0]], {name: saved[name].get("fate") for name in names}
            still = [name for name in names if fates[name] == "leaf"]
            still = [n for n in still if saved[n]["digests"] == saved[still[0]]["digests"]]
            if isinstance(array, np.ndarray):
                # Unless the steps wrote into it, it may be data that the script still reads.
                chosen.update({name: array for name in still if array.flags.writeable})
            elif resuming and still:
                chosen.update(dict.fromkeys(still, array))
            elif resuming and set(fates.values()) == {"gone"} and not _may_be_base_key(array):
                chosen[names[0]] = array
        return chosen


def _may_be_base_key(array: Any) -> bool:
    """Returns whether `array` is a random key, or is small enough to be a raw key or a seed.

    The script may derive each step's key from such an array, so a load must not overwrite it.
    """
    return _leaves.is_key(array) or array.size <= MAX_KEY_SIZE


def is_deleted(leaf: Any) -> bool:
    """Returns whether `leaf` is a JAX array that has been donated or deleted."""
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def empty(array: Any) -> None:
    """Frees the device memory of `array`, which acts as deleted until `fill` gives it new data.

    `array.delete()` is not used, as it would also delete other arrays that share the buffers.
    """
    if isinstance(array, jax.Array) and not _leaves.is_key(array) and not array.is_deleted():
        nothing = jax.device_put(np.float32(0), array.addressable_shards[0].device)
        nothing.delete()
        _replace(array, nothing)


def fill(array: Any, value: Any) -> Any:
    """Overwrites `array` in place with `value`, and returns `array`.

    If `array` cannot take that value, as when their types differ, it returns `value` instead.
    """
    if isinstance(array, np.ndarray):
        alike = isinstance(value, np.ndarray) and value.dtype == array.dtype
        if not alike or value.shape != array.shape:
            return value
        array[...] = value
    elif type(array) is type(value):
        _replace(array, value)
    else:
        return value
    return array


def _replace(array: Any, value: Any) -> None:
    """Makes the JAX array object `array` refer to the buffers of `value`."""
    array._replace_with(value)  # how JAX itself writes to a `jax.Ref`
    if not _leaves.is_key(array):
        vars(array).clear()  # cached shards would keep the old buffers
