"""Copies a state dict to host memory for `dcp.async_save`, and keeps that memory between saves."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from laststep.dcp._share import is_plain
from laststep.torch._checkpoint.buffers import Buffer, private_buffer

_ALIGNMENT = 64
_spare: list[Buffer] = []
"""The buffer that no save is reading, if any. A script makes a new writer for each save."""


class StagedCopy:
    """A deep copy of a state dict whose tensors lie in one block of host memory.

    The memory serves the next copy after `release`, or once nothing refers to these tensors.
    """

    def __init__(self, state_dict: Mapping[str, Any]) -> None:
        tensors = {id(each): each for each in _tensors_in(state_dict)}.values()
        plain = [each for each in tensors if is_plain(_local(each)) and _local(each).numel()]
        sizes = (-(-_local(each).nbytes // _ALIGNMENT) * _ALIGNMENT for each in plain)
        starts = [0, *itertools.accumulate(sizes)]
        devices = {_local(each).device for each in plain if _local(each).is_cuda}
        buffer = _take(starts[-1])
        memory = (ctypes.c_ubyte * len(buffer.view)).from_buffer(buffer.view)
        self.release = weakref.finalize(memory, _give_back, buffer)
        copies: dict[int, Any] = {}
        for tensor, start in zip(plain, starts, strict=False):
            data = _local(tensor).detach()
            buffer.put(start, data)
            flat = torch.frombuffer(memory, dtype=torch.uint8, count=data.nbytes, offset=start)
            copies[id(tensor)] = _like(tensor, flat.view(data.dtype).view(data.shape))
        for tensor in tensors:
            # The first FSDP's ShardedTensor can only be copied as a whole.
            if id(tensor) not in copies and not hasattr(tensor, "local_shards"):
                copies[id(tensor)] = _like(tensor, _local(tensor).detach().to("cpu", copy=True))
        for device in devices:
            torch.cuda.synchronize(device)
            buffer.start_pinning(device)
        self.state_dict: dict[str, Any] = copy.deepcopy(dict(state_dict), copies)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for element in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(element)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _like(tensor: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """Returns `local` as the same shard of a DTensor as `tensor`, if that is a DTensor."""
    if not isinstance(tensor, DTensor):
        return local
    # `from_local` would move the data back to the mesh's device.
    return DTensor(local, tensor._spec, requires_grad=False)


def _take(size: int) -> Buffer:
    with contextlib.suppress(IndexError):
        if len((buffer := _spare.pop()).view) >= size:
            return buffer
    return private_buffer(size + size // 1024 + (1 << 20))


def _give_back(buffer: Buffer) -> None:
    _spare[:] = [buffer]
