"""Computes checksums of batches and random number generators, cheaply enough for any step.

It imports no framework, and looks only at those that the script has imported.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MAX_ELEMENTS = 4096
"""How many evenly spaced elements of a large tensor or array are read, at most."""
MAX_LEAVES = 16
MAX_DEPTH = 4
_PLAIN = (bool, int, float, str, bytes)


class Digest:
    """The checksum of some tensors, arrays and plain values, as they are at this moment.

    It never waits for a GPU. The elements are copied to the host behind the work that is already
    queued, and `ready` says when they have arrived.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        self._crc = 0
        self._copies: list[tuple[Any, Any]] = []
        self.empty = True
        """Whether none of the given values could be read, so that the checksum covers nothing."""
        self.device = ""
        """The model of the GPU that held a tensor, if any. Another model may round differently."""
        for part in parts:
            self._add(part)

    @property
    def ready(self) -> bool:
        """Returns whether all elements have arrived from the GPU, so that `value` will not wait."""
        return all(event.query() for _, event in self._copies)

    @property
    def value(self) -> int:
        """Returns the checksum, waiting for the GPU if the digest is not `ready`."""
        crc = self._crc
        for copy, event in self._copies:
            event.synchronize()
            crc = zlib.crc32(_tensor_bytes(copy), crc)
        return crc

    def _add(self, part: Any) -> None:
        if is_tensor(part):
            self._add_tensor(part.detach())
        elif is_array(part):
            self._add_bytes(repr(part.shape).encode() + _subsampled(part).tobytes())
        elif isinstance(part, _PLAIN):
            self._add_bytes(repr(part).encode())

    def _add_tensor(self, tensor: Any) -> None:
        torch = sys.modules["torch"]
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not is_dense or tensor.device.type not in ("cpu", "cuda"):
            return
        self._add_bytes(repr(tuple(tensor.shape)).encode())
        if tensor.is_cuda:
            copy, event = _subsampled(tensor).to("cpu", non_blocking=True), torch.cuda.Event()
            event.record(torch.cuda.current_stream(tensor.device))
            self._copies.append((copy, event))
            self.device = torch.cuda.get_device_name(tensor.device)
        else:
            self._add_bytes(_tensor_bytes(_subsampled(tensor)))

    def _add_bytes(self, data: bytes | bytearray) -> None:
        self._crc, self.empty = zlib.crc32(data, self._crc), False


def is_tensor(value: Any) -> bool:
    """Returns whether `value` is a PyTorch tensor, without importing PyTorch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_array(value: Any) -> bool:
    """Returns whether `value` is a NumPy array or scalar that holds no Python objects."""
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(value, (numpy.ndarray, numpy.generic))) and (
        not value.dtype.hasobject
    )


def leaves(value: Any, depth: int = MAX_DEPTH) -> Iterator[Any]:
    """Yields the values in nested containers, in an order that is the same in every process.

    It reads only the first `MAX_LEAVES` items of each container, down to `depth` levels.
    """
    children: Iterable[Any]
    if isinstance(value, Mapping):
        children = (value[key] for key in sorted(value, key=str))
    elif isinstance(value, (list, tuple)):
        children = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    else:
        yield value
        return
    for child in itertools.islice(children, MAX_LEAVES if depth else 0):
        yield from leaves(child, depth - 1)


def content(batch: Any) -> list[Any]:
    """Returns the parts of a batch to checksum: its tensors and arrays, or else its plain values.

    Numbers and strings that come with tensors are left out. They tend to be timings and file names,
    which may differ harmlessly between runs.
    """
    found = list(itertools.islice(leaves(batch), 4 * MAX_LEAVES))
    arrays = [leaf for leaf in found if is_tensor(leaf) or is_array(leaf)]
    return arrays[:MAX_LEAVES] or [leaf for leaf in found if isinstance(leaf, _PLAIN)]


def generators() -> dict[str, int]:
    """Returns a checksum of each global random number generator that the process has."""
    # A hash of integers alone is the same in every process.
    found = {"random": hash(random.getstate()[1]) & 0xFFFFFFFF}
    if numpy_random := sys.modules.get("numpy.random"):
        found["numpy"] = Digest(leaves(numpy_random.get_state(legacy=False)["state"])).value
    if torch := sys.modules.get("torch"):
        found["torch"] = zlib.crc32(_tensor_bytes(torch.get_rng_state()))
        if torch.cuda.is_initialized():  # its state is a seed and a count, kept on the host
            found["cuda"] = zlib.crc32(_tensor_bytes(torch.cuda.get_rng_state()))
    return found


def _subsampled(array: Any) -> Any:
    """Returns a view of a tensor or an array with at most `MAX_ELEMENTS` evenly spaced elements."""
    while (count := math.prod(array.shape)) > MAX_ELEMENTS:
        # The first axis goes last, so that every sample of a batch counts if that is possible.
        axis = max(range(array.ndim), key=lambda a: (a > 0 and array.shape[a] > 1, array.shape[a]))
        stride = -(-count // MAX_ELEMENTS)
        start = min(stride, array.shape[axis]) // 2  # the edge of an image is often blank
        array = array[(slice(None),) * axis + (slice(start, None, stride),)]
    return array


def _tensor_bytes(tensor: Any) -> bytearray:
    torch = sys.modules["torch"]
    data = bytearray(tensor.numel() * tensor.element_size())
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    return data
