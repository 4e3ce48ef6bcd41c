"""Names a pytree's leaves, describes them as JSON, and compares them with a checkpoint's."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from laststep.errors import UsageError
from laststep.jax._rank_files import Entry

Address = tuple[str, ...]
"""The path of a leaf in its tree, as one string for each key."""

MAX_LISTED = 20
"""How many leaves an error message names."""

_ARRAYS = (jax.Array, np.ndarray, np.generic)
_PLAIN = (bool, int, float, str, bytes)


def addressed(tree: Any) -> dict[Address, Any]:
    """Returns all leaves by their paths, in the order of `jax.tree.leaves`."""
    leaves: dict[Address, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        address = tuple(jax.tree_util.keystr((key,), simple=True) for key in path) or ("value",)
        if address in leaves:
            raise UsageError(f"two leaves are both named {name_of(address)}: rename one")
        leaves[address] = leaf
    return leaves


def name_of(address: Address) -> str:
    """Returns a leaf's name, which is its path joined with slashes."""
    return "/".join(key.replace("%", "%25").replace("/", "%2F") for key in address)


def named(tree: Any) -> dict[str, Any]:
    """Returns the leaves of a type that can be saved, by their names."""
    return {name_of(address): leaf for address, leaf in addressed(tree).items() if is_data(leaf)}


def require_data(tree: Any) -> None:
    """Raises `UsageError` if `tree` has a leaf of a type that cannot be saved."""
    for address, leaf in addressed(tree).items():
        if not is_data(leaf):
            raise UsageError(
                f"cannot save {name_of(address)}, of type {type(leaf).__name__}: a leaf must be "
                f"an array of numbers, a number, a string or bytes. Leave it out of the tree, or "
                f"put its state there"
            )


def is_data(leaf: Any) -> bool:
    """Returns whether `leaf` is an array of numbers, a number, a string or bytes."""
    is_text_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU"
    return isinstance(leaf, _ARRAYS + _PLAIN) and not is_text_array


def is_key(leaf: Any) -> bool:
    """Returns whether `leaf` is a typed random key."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_optimizer_state(thing: Any) -> bool:
    """Returns whether `thing` is one of Optax's named tuples of state."""
    kind = type(thing)
    return issubclass(kind, tuple) and str(kind.__module__).startswith("optax.")


def data_of(leaf: Any) -> Any:
    """Returns the raw data of a typed random key, and any other leaf unchanged."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def is_local(leaf: Any) -> bool:
    """Returns whether this process holds all of `leaf`, and shares it with no other process."""
    return not isinstance(leaf, jax.Array) or leaf.sharding.is_fully_addressable


def describe(leaf: Any) -> Entry:
    """Returns a leaf's description for a checkpoint's JSON index.

    For an array it has the dtype and shape. For a number, a string or bytes it has the value.
    """
    if isinstance(leaf, bytes):
        return {"bytes": base64.b64encode(leaf).decode()}
    if not isinstance(leaf, _ARRAYS):
        return {"value": leaf}
    # A key that a step has donated no longer has its data, only the shape of it.
    data = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
    return {"dtype": data.dtype.name, "shape": list(data.shape), "parts": []}


def plain_value(entry: Entry) -> Any:
    """Returns the number, string or bytes in a leaf's JSON description from `describe`."""
    return base64.b64decode(entry["bytes"]) if "bytes" in entry else entry["value"]


def differences(
    saved: Mapping[str, Entry], leaves: Mapping[str, Any], built_alike: set[str]
) -> Iterator[str]:
    """Yields a message for each leaf that is missing, extra, or of the wrong shape or dtype.

    It compares the pytree's `leaves` with `saved`, their descriptions in a checkpoint.
    `built_alike` names the leaves that the script builds as it did in the saved run. Those may have
    any saved shape and dtype, since it was the training steps that changed them.
    """
    for name in sorted(saved.keys() - leaves.keys()):
        yield f"{name}: only in the checkpoint"
    for name, leaf in leaves.items():
        if name not in saved:
            yield f"{name}: not in the checkpoint"
        elif name not in built_alike and not _fits(saved[name], leaf):
            before, now = _summary(saved[name]), _summary(describe(leaf))
            yield f"{name}: {before} in the checkpoint, {now} now"


def _fits(saved: Entry, leaf: Any) -> bool:
    """Returns whether a saved leaf has a shape and a dtype that can replace `leaf`."""
    now = describe(leaf)
    # A step turns numbers into arrays and back, and gives a weakly typed array its dtype.
    if "dtype" not in saved or "dtype" not in now:
        return not saved.get("shape") and not now.get("shape")
    same_dtype = saved["dtype"] == now["dtype"] or getattr(leaf, "weak_type", False)
    return bool(same_dtype and saved["shape"] == now["shape"])


def _summary(entry: Entry) -> str:
    """Returns the dtype and shape in a leaf's JSON description, as text for an error message."""
    return f"{entry['dtype']} {entry['shape']}" if "dtype" in entry else "a plain value"
