"""Describes a rank's shard under FSDP1, which is a range of a flattened tensor's elements.

A checkpoint holds such a range as a few rectangular parts of the tensor in its original shape. So
it looks like any other checkpoint to whoever reads it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from laststep_common.formats.shard_index import Sharding
from laststep_common.formats.tensor_files import Box

_ATTRIBUTE = "_laststep_flat_shard"


@dataclass(frozen=True)
class FlatRange:
    """The elements of a tensor that this rank holds, counted in the order of its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int
    count: int
    offset: int
    """Where the whole tensor begins in the flat parameter."""
    total: int
    """The length of the flat parameter, with its padding."""
    sharding: Sharding
    """How the ranks split the flat parameter."""
    replicas: tuple[int, ...]
    """The ranks that hold this same range."""
    first_holder: int
    """A rank that holds the tensor's first element."""

    def boxes(self) -> Iterator[Box]:
        """Yields the rectangular parts of the tensor that make up the range."""
        axes = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
        if self.count:
            yield from _boxes(Box.whole(self.shape), axes, self.start, self.start + self.count)

    def view(self, flat: torch.Tensor, box: Box) -> torch.Tensor:
        """Returns one of `boxes` as a view of `flat`, the vector of the range's elements."""
        first = sum(at * stride for at, stride in zip(box.offsets, self.strides, strict=True))
        return flat.as_strided(box.shape, self.strides, flat.storage_offset() + first - self.start)


@dataclass(frozen=True)
class FlatShard:
    """A range of a tensor, together with the script's tensor in whose memory it lies."""

    range: FlatRange
    source: torch.Tensor


def mark(source: torch.Tensor, part: FlatRange, position: int = 0) -> torch.Tensor:
    """Returns a vector that stands for a range in a save or a load, as a DTensor does for a shard.

    It is a view of the dense tensor `source`, in which the range begins at element `position`.
    """
    view = source.detach().as_strided((part.count,), (1,), source.storage_offset() + position)
    if isinstance(source, torch.nn.Parameter):
        view = torch.nn.Parameter(view, source.requires_grad)
    setattr(view, _ATTRIBUTE, FlatShard(part, source))
    return view


def flat_shard(tensor: object) -> FlatShard | None:
    """Returns what a result of `mark` stands for, or `None` for any other value."""
    return vars(tensor).get(_ATTRIBUTE) if isinstance(tensor, torch.Tensor) else None


def _boxes(box: Box, axes: list[int], start: int, stop: int) -> Iterator[Box]:
    """Cuts the elements from `start` to `stop` of `box` into boxes. `axes` run from the slowest."""
    if stop - start == box.count:
        yield box
        return
    axis, *inner = axes
    row = math.prod(box.shape[each] for each in inner)
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and (rows := (stop - start) // row):
            yield box.narrow(axis, index, rows)
            start += rows * row
        else:
            end = min(row, stop - index * row)
            yield from _boxes(box.narrow(axis, index, 1), inner, within, end)
            start = index * row + end
