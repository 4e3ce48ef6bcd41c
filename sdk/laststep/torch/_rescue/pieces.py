"""Describes tensor pieces as JSON data, and carries the values of small ones as bytes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from laststep.torch._checkpoint.tensors import CODES, TYPES, Piece, is_flat
from laststep_common.formats.tensor_files import Box

Key = tuple[str, Box]
"""A piece's name and box, which identify it on every rank."""


def describe(piece: Piece) -> dict[str, Any]:
    """Returns all of a piece but its values."""
    readers, allowed = piece.readers, piece.allowed
    return {
        "name": piece.name,
        "dtype": CODES[piece.data.dtype],
        "box": [piece.box.offsets, piece.box.shape],
        "readers": readers and [readers.start, readers.stop, readers.step],
        "allowed": None if allowed is None else sorted(allowed),
        "sharded": piece.sharded,
    }


def key_of(described: dict[str, Any]) -> Key:
    """Returns the key of a piece from what `describe` has returned."""
    return described["name"], Box(*map(tuple, described["box"]))


def rebuild(described: dict[str, Any], data: torch.Tensor) -> Piece:
    """Returns the piece that `describe` has described, with these values."""
    readers, allowed = described["readers"], described["allowed"]
    return Piece(
        *key_of(described),
        data,
        readers=readers and range(*readers),
        allowed=None if allowed is None else frozenset(allowed),
        sharded=described["sharded"],
    )


def to_bytes(data: torch.Tensor) -> bytes:
    """Returns a tensor's values as they would lie in a file."""
    if not is_flat(data):
        data = data.cpu().resolve_conj().resolve_neg().contiguous()
    return ctypes.string_at(data.data_ptr(), data.nbytes)


def from_bytes(described: Iterable[dict[str, Any]], content: bytes) -> Iterator[Piece]:
    """Yields the described pieces, whose values follow each other in `content`."""
    position = 0
    for each in described:
        box, dtype = key_of(each)[1], TYPES[each["dtype"]]
        start, position = position, position + box.count * dtype.itemsize
        data = torch.frombuffer(bytearray(content[start:position]), dtype=dtype)
        yield rebuild(each, data.view(box.shape))
