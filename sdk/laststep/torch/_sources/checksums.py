"""Computes checksums of a dataset's samples, with which ranks and attempts compare streams."""

from __future__ import annotations

import os
import types
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

_MAX_BYTES = 1 << 16
CODE_TYPES = (type, types.ModuleType, types.FunctionType, types.MethodType)


def sample_checksum(value: Any, crc: int = 0, depth: int = 6) -> int:
    """Returns a checksum of a sample that is the same in every process.

    It continues from the checksum `crc`, and looks `depth` levels into nested values.
    """
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            return crc
        flat = value.detach().flatten()
        return sample_checksum(flat[:: len(flat) // 512 + 1].tolist(), crc)
    if value is None or isinstance(value, str | int | float | complex | os.PathLike):
        return zlib.crc32(ascii(value).encode(), crc)
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value[:: len(value) // _MAX_BYTES + 1], crc)
    if getattr(getattr(value, "dtype", None), "hasobject", False):
        value = value.tolist()
    elif hasattr(type(value), "tobytes"):  # arrays and images
        return sample_checksum(value.tobytes(), crc)
    if isinstance(value, list | tuple) and all(type(each) in (int, float) for each in value):
        return zlib.crc32(repr(list(value)).encode(), crc)
    parts: Iterable[Any] = ()
    if isinstance(value, Mapping):
        # WebDataset adds the path of its local copy, which may differ by machine.
        parts = [value[key] for key in sorted(value, key=str) if key != "__local_path__"]
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, (set, frozenset)):
        parts = sorted(value, key=str)
    elif not isinstance(value, CODE_TYPES):
        slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        parts = [*slots, *getattr(value, "__dict__", {}).values()]
    for part in parts if depth else ():
        crc = sample_checksum(part, crc, depth - 1)
    return crc
