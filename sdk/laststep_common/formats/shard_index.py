"""Defines the index in `state.json` that says which ranks hold each part of each DTensor.

It describes a tensor's mesh and how that splits it, and does not list every shard. So each rank
writes it without communication, and it stays small. The files' headers have the last word: a reader
that does not find a part where the index says looks in all files.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sharding:
    """The way in which a mesh of ranks splits a tensor."""

    mesh: tuple[int, ...]
    """The mesh's size along each of its dimensions."""
    ranks: tuple[int, ...]
    """The mesh's global ranks, in row-major order."""
    splits: tuple[tuple[int, int], ...]
    """Pairs of a mesh dimension and the tensor axis that it cuts as `torch.chunk` does, in order.

    Along the other mesh dimensions, the ranks hold replicas.
    """

    def holders(
        self, shape: Sequence[int], offsets: Sequence[int], lengths: Sequence[int]
    ) -> list[int]:
        """Returns the ranks whose shard overlaps a rectangular part of a tensor of this shape."""
        # Each shard so far is its mesh coordinates, and its range of indices along each axis.
        shards: list[tuple[dict[int, int], dict[int, range]]] = [
            ({}, dict(enumerate(map(range, shape))))
        ]
        for dimension, axis in self.splits:
            wanted = range(offsets[axis], offsets[axis] + lengths[axis])
            shards = [
                (point | {dimension: number}, spans | {axis: chunk})
                for point, spans in shards
                for number, chunk in _chunks(spans[axis], self.mesh[dimension], wanted)
            ]
        return sorted(rank for point, _ in shards for rank in self._ranks_at(point))

    def _ranks_at(self, point: Mapping[int, int]) -> Iterable[int]:
        """Yields the ranks that have these coordinates, and any along the other dimensions."""
        along = [[point[n]] if n in point else range(size) for n, size in enumerate(self.mesh)]
        for coordinates in itertools.product(*along):
            position = 0
            for at, size in zip(coordinates, self.mesh, strict=True):
                position = position * size + at
            yield self.ranks[position]


def _chunks(span: range, count: int, wanted: range) -> list[tuple[int, range]]:
    """Cuts `span` into `count` chunks, and returns those that overlap `wanted`, with numbers."""
    start, stop = max(span.start, wanted.start), min(span.stop, wanted.stop)
    if start >= stop:
        return []
    size = -(-len(span) // count)
    numbers = range((start - span.start) // size, (stop - 1 - span.start) // size + 1)
    return [(number, span[number * size : (number + 1) * size]) for number in numbers]


def describe(names: Iterable[tuple[Sharding, Sequence[str]]]) -> list[dict[str, Any]]:
    """Returns the index as JSON data, given the names of the tensors that have each sharding."""
    return [vars(sharding) | {"tensors": tensors} for sharding, tensors in names]


def parse(described: Iterable[Mapping[str, Any]]) -> dict[str, Sharding]:
    """Returns each tensor's sharding by the tensor's name, from what `describe` has returned."""
    found: dict[str, Sharding] = {}
    for each in described:
        splits = tuple((dimension, axis) for dimension, axis in each["splits"])
        sharding = Sharding(tuple(each["mesh"]), tuple(each["ranks"]), splits)
        found |= dict.fromkeys(each["tensors"], sharding)
    return found
