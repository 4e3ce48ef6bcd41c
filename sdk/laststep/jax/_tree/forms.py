"""Records and restores a leaf's form: its Python type, dtype, shape, weak type and sharding.

A step may return a leaf in another form than the script built it. The first step after a resume is
the same compiled program as in an undisturbed run only if the leaf comes back in the saved form.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from laststep.jax._rank_files import Entry
from laststep.jax._tree import leaves

Form = dict[str, Any]
"""A leaf's Python type, dtype, shape, weak type and sharding, as JSON stores them."""

_UNKNOWN = {"sharding": "other"}


@dataclass(frozen=True)
class Target:
    """The Python type, sharding and weak type with which to restore one leaf."""

    kind: str
    """The leaf's type: `jax`, `numpy`, `scalar` (a NumPy scalar) or `plain` (a Python value)."""
    sharding: Any = None
    """The sharding, or `None` for an uncommitted array, which must stay so for `jit` to move it."""
    weak: bool = False
    key: Any = None
    """The PRNG implementation, if the leaf is a typed random key."""


def form_of(leaf: Any) -> Form:
    """Returns the type, dtype, shape, weak type and sharding of `leaf`, as JSON can store them."""
    entry = leaves.describe(leaf)
    form = {"kind": _kind_of(leaf), "dtype": entry.get("dtype"), "shape": entry.get("shape")}
    if leaves.is_key(leaf):
        form["key"] = str(jax.random.key_impl(leaf))
    elif getattr(leaf, "weak_type", False):
        form["weak"] = True
    if (sharding := _sharding_of(leaf)) is not None:
        form["placement"] = _placement_of(sharding)
    return form


def cluster() -> list[Any]:
    """Returns JAX's platform, number of processes and number of devices.

    A saved sharding is reused only if these are the same as at the save.
    """
    return [jax.default_backend(), jax.process_count(), jax.device_count()]


def same_except_placement(one: Form | None, other: Form | None) -> bool:
    """Returns whether two results of `form_of` are equal apart from their shardings."""
    if one is None or other is None:
        return one is other
    return one | {"placement": None} == other | {"placement": None}


def target_for(leaf: Any, built: Form | None, entry: Entry, same_devices: bool) -> Target:
    """Chooses the type and sharding with which a leaf is restored.

    They are the saved ones, unless the script now builds the leaf differently or the devices have
    changed. `leaf` is the value to be replaced, and `entry` is its description in the checkpoint.
    `built` is its `form_of` at `join`, or `None` if a training step added the leaf.
    """
    key = jax.random.key_impl(leaf) if leaves.is_key(leaf) else None
    sharding, saved, first = _sharding_of(leaf), entry.get("form"), entry.get("first_form")
    if saved is None or not same_except_placement(built, first):
        weak = bool(saved and saved.get("weak") and getattr(leaf, "weak_type", False))
        kind = "scalar" if _kind_of(leaf) == "plain" else _kind_of(leaf)
        return Target(kind if "dtype" in entry else "plain", sharding, weak, key)
    placement = saved.get("placement")
    if saved["kind"] != "jax":
        sharding = None
    elif same_devices and built == first and placement != _UNKNOWN:
        sharding = placement and _sharding_from(placement)
    key = (key or saved["key"]) if "key" in saved else None
    return Target(saved["kind"], sharding, saved.get("weak", False), key)


def in_form(value: Any, target: Target) -> Any:
    """Gives a loaded value the type and sharding of `target`, with no copy on a device."""
    if target.kind == "plain":
        return value
    value = leaves.data_of(value)
    if target.kind != "jax":
        array = np.array(value) if isinstance(value, jax.Array) else np.asarray(value)
        return array if target.kind == "numpy" else array[()]
    if not isinstance(value, jax.Array):
        value = _to_device(np.asarray(value), target.sharding)
    placed = target.sharding is not None or len(value.sharding.device_set) > 1
    if (value.weak_type, value.committed) != (target.weak, placed):
        # JAX has no public way to set either of these without a copy.
        shards = [shard.data for shard in value.addressable_shards]
        aval = value.aval.update(weak_type=target.weak)
        value = type(value)(aval, value.sharding, shards, placed)
    return value if target.key is None else jax.random.wrap_key_data(value, impl=target.key)


def _to_device(array: Any, sharding: Any) -> Any:
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def _kind_of(leaf: Any) -> str:
    kinds = {"jax": jax.Array, "numpy": np.ndarray, "scalar": np.generic}
    return next((kind for kind, type_ in kinds.items() if isinstance(leaf, type_)), "plain")


def _sharding_of(leaf: Any) -> Any:
    """Returns the sharding of a JAX array that is pinned to its devices, and otherwise `None`.

    JAX calls such an array *committed*.
    """
    # A key's sharding fits its data too, whose further axes are never split.
    return leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None


@functools.cache
def _placement_of(sharding: Any) -> dict[str, Any]:
    """Describes `sharding` as JSON, with devices by their numbers so that it fits other hosts."""
    devices: list[Any]
    if isinstance(sharding, SingleDeviceSharding):
        devices, mesh = list(sharding.device_set), {}
    elif isinstance(sharding, NamedSharding) and _has_plain_axes(sharding):
        devices = list(sharding.mesh.devices.flat)
        mesh = {
            "axes": list(sharding.mesh.axis_names),
            "sizes": list(sharding.mesh.axis_sizes),
            "types": [each.name for each in sharding.mesh.axis_types],
            "spec": [list(each) if isinstance(each, tuple) else each for each in sharding.spec],
        }
    else:
        return _UNKNOWN
    platform, local = devices[0].platform, sharding.is_fully_addressable
    if not local and isinstance(sharding, SingleDeviceSharding):
        return _UNKNOWN
    present = _devices(platform, local)
    positions = {device: at for at, device in enumerate(present)}
    return {
        "platform": platform,
        "local": local,
        "devices": None if devices == present else [positions[device] for device in devices],
        "memory": sharding.memory_kind,
        **mesh,
    }


def _has_plain_axes(sharding: Any) -> bool:
    """Returns whether JSON can describe the mesh and the partition spec of a `NamedSharding`."""
    named_by_text = all(isinstance(name, str) for name in sharding.mesh.axis_names)
    return named_by_text and not sharding.spec.unreduced and not sharding.spec.reduced


def _sharding_from(placement: dict[str, Any]) -> Any:
    """Builds the sharding that `_placement_of` described, on this cluster's devices."""
    present = _devices(placement["platform"], placement["local"])
    devices = [present[at] for at in placement["devices"] or range(len(present))]
    if "axes" not in placement:
        return SingleDeviceSharding(devices[0], memory_kind=placement["memory"])
    types = tuple(AxisType[name] for name in placement["types"])
    mesh = Mesh(np.array(devices).reshape(placement["sizes"]), placement["axes"], types)
    spec = (tuple(each) if isinstance(each, list) else each for each in placement["spec"])
    partitions = PartitionSpec(*spec)  # type: ignore[no-untyped-call]
    return NamedSharding(mesh, partitions, memory_kind=placement["memory"])


def _devices(platform: str, local: bool) -> list[Any]:
    return list(jax.local_devices(backend=platform) if local else jax.devices(platform))
