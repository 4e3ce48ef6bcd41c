"""Turns a rank's part of a DCP save plan into the tensor pieces that it writes."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem

from laststep.dcp._metadata import box_of
from laststep.torch._checkpoint.tensors import CODES, Piece, covering_range
from laststep_common.formats.dcp_files import chunk_name
from laststep_common.formats.tensor_files import Box

Readers = Mapping[MetadataIndex, range]
"""For each item, a range with the ranks that load it at the same size and mesh."""


@dataclass(frozen=True)
class Held:
    """The items that one rank has, before the planner leaves each replica to a single rank."""

    rank: int
    items: Sequence[MetadataIndex]


def with_readers(plans: Sequence[SavePlan]) -> list[SavePlan]:
    """Replaces the `Held` in each rank's plan by the `Readers` of the items that it writes."""
    if not all(isinstance(plan.storage_data, Held) for plan in plans):
        # A planner that caches its plans leaves out those of the ranks with no change.
        return [replace(plan, storage_data={}) for plan in plans]
    holders: dict[MetadataIndex, list[int]] = {}
    for plan in plans:
        for index in plan.storage_data.items:
            holders.setdefault(index, []).append(plan.storage_data.rank)

    def readers(plan: SavePlan) -> Readers:
        written = (item.index for item in plan.items)
        return {index: covering_range(holders[index]) for index in written if index in holders}

    return [replace(plan, storage_data=readers(plan)) for plan in plans]


def is_plain(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is one array of a type that a safetensors file can hold."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense and tensor.dtype in CODES


def piece_of(
    item: WriteItem, planner: SavePlanner, readers: range | None
) -> tuple[Piece, str | None]:
    """Returns an item's data as a piece, with its safetensors type, or `None` if it is bytes."""
    data, described = planner.resolve_data(item), item.tensor_data
    name = chunk_name(item.index.fqn, described.chunk.offsets if described else ())
    if isinstance(data, torch.Tensor):
        if described and is_plain(data):
            box = box_of(described.chunk)
            return Piece(name, box, data.detach().reshape(box.shape), readers), CODES[data.dtype]
        tensor, data = data, io.BytesIO()
        torch.save(tensor.detach().to("cpu", copy=True), data)
    content = torch.frombuffer(bytearray(data.getbuffer()), dtype=torch.uint8)
    return Piece(name, Box.whole(content.shape), content, readers), None
