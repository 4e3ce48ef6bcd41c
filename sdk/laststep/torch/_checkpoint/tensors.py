"""Provides helpers that cut tensors into pieces for a checkpoint, and identify their memory.

A *piece* is a rectangular part of a tensor. A *reference* is the JSON object that stands for a
tensor in a rank's `state.json`, and gives its name, type and shape.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from laststep.torch._checkpoint import wrappers
from laststep.torch._checkpoint.flat_ranges import flat_shard
from laststep.torch._checkpoint.wrappers import is_sharded as is_sharded
from laststep_common.formats.shard_index import Sharding
from laststep_common.formats.tensor_files import (
    DTYPES,
    PAIRS,
    SUBCLASS,
    Box,
    is_subclass,
    is_tensor,
)

CODES = {getattr(torch, name): code for code, (name, _) in DTYPES.items() if hasattr(torch, name)}
"""The safetensors code of each dtype that a checkpoint can hold."""
TYPES = {code: dtype for dtype, code in CODES.items()}


@dataclass(frozen=True)
class Piece:
    """A rectangular part of a tensor, such as one rank's shard, that is written or read as a unit.

    `box` gives its offsets and shape within the whole tensor, and `data` holds its values.
    """

    name: str
    box: Box
    data: torch.Tensor
    readers: range | None = None
    """A range with the ranks that read it back at the same size and mesh, or `None` for all."""
    allowed: frozenset[str] | None = None
    """Which of `nan`, `inf` and `-inf` the piece may hold, or `None` if it is not checked."""
    unaliased: bool = False
    """Whether it is of a parameter or of optimizer state whose memory nothing else refers to."""
    sharded: bool = False
    """Whether it is of a DTensor, or of a tensor that FSDP1 has sharded."""
    frozen: bool = False
    """Whether it is of a weight that the script built frozen, and so is not expected to change."""

    def part(self, box: Box) -> Piece:
        """Returns the part of this piece that lies in `box`, as a view of the same memory."""
        if box == self.box:
            return self
        starts = [a - b for a, b in zip(box.offsets, self.box.offsets, strict=True)]
        slices = tuple(slice(a, a + n) for a, n in zip(starts, box.shape, strict=True))
        return dataclasses.replace(self, box=box, data=self.data[slices])


def split_evenly(pieces: Sequence[Piece], parts: int) -> list[list[Piece]]:
    """Divides pieces into `parts` lists of about equal size in bytes.

    A piece that lies across a boundary is cut between its rows.
    """
    runs: list[list[Piece]] = [[] for _ in range(parts)]
    share = -(-sum(piece.data.nbytes for piece in pieces) // parts)
    position = 0
    for piece in pieces:
        rows = piece.box.shape[0] if piece.box.shape else 1
        row_bytes = piece.data.nbytes // rows
        row = 0
        while row < rows:
            run = position // share
            count = min(rows - row, -(-((run + 1) * share - position) // row_bytes))
            runs[run].append(
                piece if count == rows else piece.part(piece.box.narrow(0, row, count))
            )
            row += count
            position += count * row_bytes
    return runs


def is_flat(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor lies in CPU memory as exactly the bytes that a file would hold."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def is_unaliased(data: torch.Tensor) -> bool:
    """Returns whether a CPU tensor's memory has no other tensor, array or DLPack capsule on it."""
    if not data.is_cpu or type(data) not in (torch.Tensor, torch.nn.Parameter):
        return False
    storage = data.untyped_storage()  # which is the second user
    # A DLPack array holds the tensor itself. So does autograd, whose tensors DLPack refuses.
    is_exported = not data.requires_grad and data._use_count() > 1  # type: ignore[attr-defined]
    return torch._C._storage_Use_Count(storage._cdata) == 2 and not is_exported


def local_piece(name: str, tensor: Any) -> Piece:
    """Returns the part of a tensor that is in this process, which is all of a plain tensor."""
    if is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements):
        raise TypeError(f"{name} is a DTensor with a pending reduction: redistribute it first")
    return Piece(name, local_box(tensor), wrappers.local_data(tensor).detach())


def local_pieces(name: str, tensor: Any) -> list[Piece]:
    """Does what `local_piece` does, also for a shard of FSDP1, which has several pieces or none."""
    if (shard := flat_shard(tensor)) is None:
        return [local_piece(name, tensor)]
    flat = tensor.detach()
    return [Piece(name, box, shard.range.view(flat, box)) for box in shard.range.boxes()]


def local_box(tensor: Any) -> Box:
    """Returns which part of a DTensor this rank holds, or all of any other tensor."""
    if not is_sharded(tensor):
        return Box.whole(tensor.shape)
    offsets = _shard_offsets(tensor.shape, tensor.device_mesh, tuple(tensor.placements))
    return Box(offsets, tuple(tensor._local_tensor.shape))


def whole_shape(tensor: Any) -> list[int]:
    """Returns the shape that a tensor has in a checkpoint, over all ranks."""
    return list(shard.range.shape if (shard := flat_shard(tensor)) else tensor.shape)


def as_bytes_if_packed(data: torch.Tensor) -> torch.Tensor:
    """Returns a view as `uint8` of a float4 tensor, which torch may be unable to copy."""
    return data.view(torch.uint8) if CODES.get(data.dtype) == PAIRS else data


@functools.lru_cache(maxsize=4096)
def _shard_offsets(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> tuple[int, ...]:
    """Returns the offset along each axis of this rank's shard within the whole DTensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def split_axes(tensor: Any) -> list[int | None]:
    """Returns which tensor axis each mesh dimension of a DTensor shards, or `None` if none."""
    return [getattr(placement, "dim", None) for placement in tensor.placements]


@functools.lru_cache(maxsize=256)
def sharding_of(mesh: Any, placements: tuple[Any, ...]) -> Sharding:
    """Returns how a DTensor's mesh and placements split it, for the checkpoint's index."""
    splits = [(n, each.dim) for n, each in enumerate(placements) if hasattr(each, "dim")]
    # FSDP2 over tensor parallelism has a strided shard, which cuts what the later dimensions leave.
    strided = [split for split in splits if hasattr(placements[split[0]], "split_factor")]
    ordered = [split for split in splits if split not in strided] + strided[::-1]
    return Sharding(tuple(mesh.mesh.shape), tuple(mesh.mesh.flatten().tolist()), tuple(ordered))


def covering_range(ranks: Iterable[int]) -> range:
    """Returns the shortest `range` that has all of `ranks`."""
    first, *rest = ordered = sorted(ranks)
    return range(first, ordered[-1] + 1, math.gcd(*(rank - first for rank in rest)) or 1)


def view_key(data: torch.Tensor) -> tuple[Any, ...]:
    """Returns a key that is equal for tensors that view the same memory in the same way."""
    view = (data.shape, data.stride(), data.dtype, data.is_conj(), data.is_neg())
    return (data.device, data.data_ptr(), *view)


def address_of(tensor: Any) -> tuple[Any, ...]:
    """Returns a key that is equal for tensors of one shape and type over the same memory."""
    local = shard.source if (shard := flat_shard(tensor)) else next(wrappers.leaves(tensor))
    if local.layout != torch.strided or local.is_nested or torch.nn.parameter.is_lazy(local):
        return (id(tensor),)
    return local_address(local)


def local_address(data: torch.Tensor) -> tuple[Any, ...]:
    """Returns a dense tensor's address, shape and dtype, which identify its memory."""
    return data.data_ptr(), data.shape, data.dtype


def fits(reference: dict[str, Any], tensor: Any) -> bool:
    """Returns whether `tensor` has memory of the shape and type that a saved reference has."""
    if not (
        isinstance(tensor, torch.Tensor)
        and not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))
        and whole_shape(tensor) == reference["shape"]
        and CODES.get(tensor.dtype) == reference["dtype"]
    ):
        return False
    if not is_subclass(reference):
        return not wrappers.is_wrapper(wrappers.local_data(tensor))
    local, saved = wrappers.local_shard(tensor), reference["inner"]
    if wrappers.class_name(type(local)) != reference[SUBCLASS]:
        return False
    inner = wrappers.flatten(local)[0]
    return inner.keys() == saved.keys() and all(fits(saved[key], inner[key]) for key in inner)


def references(node: Any) -> Iterator[dict[str, Any]]:
    """Yields every tensor placeholder, `{"$tensor": name, ...}`, in a saved JSON value."""
    if is_tensor(node):
        yield node
    elif isinstance(node, dict | list):
        for element in node.values() if isinstance(node, dict) else node:
            yield from references(element)
