"""Computes checksums of the shards of an array that this process holds, with no collective."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from laststep.jax._tree import leaves

MAX_BYTES_ON_HOST = 1 << 18
"""The size up to which a shard is read on the host, as compiling for its device takes longer."""


def start(leaf: Any) -> dict[str, Any]:
    """Starts computing a checksum of each of this process's shards of `leaf`.

    It does not wait for the device. Each checksum is a number or a JAX scalar, under its shard's
    index ranges.
    """
    data = leaves.data_of(leaf)
    if not isinstance(data, jax.Array):
        return {_region((), np.shape(data)): _on_host(data)}
    shards = {_region(shard.index, data.shape): shard for shard in data.addressable_shards}
    return {
        region: of_shard(shard.data, shard.device, _on_host, _weighted_sum)
        for region, shard in shards.items()
    }


def of(leaf: Any) -> dict[str, int]:
    """Returns the checksum of each of this process's shards of `leaf`, waiting for the device."""
    return {region: int(jax.device_get(digest)) for region, digest in start(leaf).items()}


def disagree(one: Mapping[str, int], other: Mapping[str, int]) -> bool:
    """Returns whether two sets of per-shard checksums differ for any shard that is in both."""
    return any(one[region] != other[region] for region in one.keys() & other.keys())


def _region(index: tuple[slice, ...], shape: tuple[int, ...]) -> str:
    """Returns the index ranges that a shard covers as text, such as `0:4,8:16`."""
    sides = zip(index or (slice(None),) * len(shape), shape, strict=True)
    return ",".join("{}:{}".format(*side.indices(length)) for side, length in sides)


def of_shard(
    data: Any, device: Any, on_host: Callable[[Any], Any], on_device: Callable[[Any], Any]
) -> Any:
    """Calls `on_host` or `on_device` with `data`, one shard of an array, and returns the result.

    A shard that is small, or is offloaded from the memory of `device`, is copied to the host for
    `on_host`. Any other stays where it is, for `on_device`.
    """
    is_offloaded = data.sharding.memory_kind != device.default_memory().kind
    if is_offloaded or data.nbytes <= MAX_BYTES_ON_HOST:
        return on_host(jax.device_get(data))
    with jax.set_mesh(None):  # under the script's mesh, `jit` refuses an array on one device
        return on_device(data)


def _on_host(data: Any) -> int:
    if isinstance(data, int | float | str | bytes) and not isinstance(data, np.generic):
        return zlib.crc32(ascii(data).encode())
    return zlib.crc32(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)


@jax.jit
def _weighted_sum(data: Any) -> Any:
    """Computes a 32-bit checksum of an array on its device.

    Each element's bits are mixed with its index, and the results are added as integers, so the
    order in which the device adds them does not matter.
    """
    if jnp.issubdtype(data.dtype, jnp.complexfloating):
        data = jnp.stack([data.real, data.imag])
    if data.dtype == jnp.bool_ or jax.dtypes.itemsize_bits(data.dtype) < 8:
        data = data.astype(jnp.float32)
    unsigned = jnp.dtype(f"uint{8 * min(data.dtype.itemsize, 4)}")
    words = jax.lax.bitcast_convert_type(data, unsigned).astype(jnp.uint32)
    position = jnp.uint32(0)
    for axis in range(words.ndim):
        stride = np.uint32(math.prod(words.shape[axis + 1 :]) % 2**32)
        position += jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis) * stride
    mixed = (words ^ (position * np.uint32(0x9E3779B1))) * np.uint32(0x85EBCA6B)
    return jnp.sum(mixed ^ (mixed >> np.uint32(15)), dtype=jnp.uint32)
