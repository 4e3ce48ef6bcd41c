"""Decides which of a rank's tensor pieces go into which file, and which pool file holds each."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from laststep.torch._checkpoint.tensors import CODES, Piece, covering_range, split_evenly
from laststep_common.formats.tensor_files import BLOCK, PLAIN, SHARDS, header, padded

_FILES = 8
"""The number of files into which a share is cut, so that threads write and send it in parallel."""
_SMALLEST_FILE = 32 << 20
_SMALLEST_GROUP = 1 << 20
_LARGEST_FILE = 2 << 30
_MOST_PADDING = 32 << 20  # safetensors refuses a header of over 100 MB


@dataclass(frozen=True)
class Label:
    """Says what kind of tensors a file holds, and who reads it back."""

    kind: str
    """`PLAIN` or `SHARDS`."""
    readers: range | None
    """A range with the ranks that read the file at the same size and mesh, or `None` for all."""


@dataclass
class TensorFile:
    """The tensor pieces of one safetensors file, in the order in which they lie in it."""

    pieces: list[Piece]

    def __post_init__(self) -> None:
        # The widest type first keeps every tensor aligned, as safetensors allows no gaps.
        self.pieces = sorted(self.pieces, key=lambda piece: -piece.data.itemsize)
        self.data_bytes = sum(piece.data.nbytes for piece in self.pieces)
        kind = SHARDS if any(piece.sharded for piece in self.pieces) else PLAIN
        self.label = Label(kind, _union({piece.readers for piece in self.pieces}))

    @functools.cached_property
    def head(self) -> bytes:
        """The file's safetensors header, padded to whole blocks."""
        return header((piece.name, CODES[piece.data.dtype], piece.box) for piece in self.pieces)

    @property
    def size(self) -> int:
        """The file's size in bytes, rounded up to whole blocks."""
        return len(self.head) + padded(self.data_bytes)


def plan_files(share: Sequence[Piece]) -> list[TensorFile]:
    """Divides the tensor pieces that this rank writes into files."""
    return [file for group in _groups(share) for file in _cut_evenly(group)]


def plan_for_pool(
    share: Sequence[Piece], capacities: Sequence[int]
) -> list[tuple[TensorFile, int | None]]:
    """Divides this rank's tensor pieces into files, so as to reuse pool files of these sizes.

    Each file comes with the index in `capacities` of the pool file for it, or `None` if it needs a
    new one. If the share has changed by more than the pool files' slack, it is cut to fill them.
    """
    free: list[int] = list(capacities)  # a file that is given out counts as having no capacity
    planned: list[tuple[TensorFile, int | None]] = []

    def place(files: list[TensorFile]) -> None:
        for file, index in zip(files, match([file.size for file in files], free), strict=True):
            planned.append((file, index))
            if index is not None:
                free[index] = 0

    changed = []
    for group in _groups(share):
        files = _cut_evenly(group)
        if None in match([file.size for file in files], free):
            changed.append(group)
        else:
            place(files)
    for rest in changed:
        for index in sorted(range(len(free)), key=lambda index: -free[index]):
            if free[index] >= _SMALLEST_FILE // 2:
                file, left = _fill(rest, free[index])
                if file.pieces and _fits(file.size, free[index]):
                    planned.append((file, index))
                    free[index], rest = 0, left
        place(_cut_evenly(rest))
    return planned


def with_slack(size: int) -> int:
    """Returns the size of a new pool file for `size` bytes, which leaves room for some growth."""
    return size + size // 1024 // BLOCK * BLOCK


def match(sizes: Sequence[int], capacities: Sequence[int]) -> list[int | None]:
    """Returns for each file size the index of a different pool file that suits it, or `None`."""
    unused = sorted(range(len(capacities)), key=capacities.__getitem__)
    found: list[int | None] = [None] * len(sizes)
    for number in sorted(range(len(sizes)), key=sizes.__getitem__):
        index = next((each for each in unused if _fits(sizes[number], capacities[each])), None)
        if index is not None:
            found[number] = index
            unused.remove(index)
    return found


def _fits(size: int, capacity: int) -> bool:
    """Returns whether a file can fill a pool file, with little padding in its header."""
    return 0 <= capacity - size <= min(capacity // 64, _MOST_PADDING)


def _groups(share: Sequence[Piece]) -> list[list[Piece]]:
    """Separates the pieces that have different readers, so that a pod fetches only what it needs.

    Shards of DTensors are always apart from plain tensors, since after a resize a rank loads the
    two from different ranks.
    """
    plain, shards = ([piece for piece in share if piece.sharded is kind] for kind in (False, True))
    return _by_readers(plain) + _by_readers(shards)


def _by_readers(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Groups pieces by their readers. A tiny group joins one that its readers fetch anyway."""
    groups: dict[range | None, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.readers, []).append(piece)
    for readers, group in list(groups.items()):
        if sum(piece.data.nbytes for piece in group) < _SMALLEST_GROUP:
            wider = [each for each in groups if each != readers and _union({each, readers}) == each]
            if wider:
                groups[wider[0]] += groups.pop(readers)
    return list(groups.values())


def _union(ranges: set[range | None]) -> range | None:
    """Returns a range that has all ranks of `ranges`, among which `None` stands for all ranks."""
    if None in ranges or not ranges:
        return None
    return covering_range(rank for each in ranges if each for rank in (*each[:2], each[-1]))


def _cut_evenly(pieces: Sequence[Piece]) -> list[TensorFile]:
    size = sum(piece.data.nbytes for piece in pieces)
    count = max(1, min(_FILES, size // _SMALLEST_FILE), -(-size // _LARGEST_FILE))
    return [TensorFile(run) for run in split_evenly(pieces, count) if run]


def _fill(pieces: Sequence[Piece], capacity: int) -> tuple[TensorFile, list[Piece]]:
    """Returns a file of the first pieces that fit in `capacity` bytes, and the other pieces."""
    room = capacity - BLOCK
    while True:
        taken, rest = _take(pieces, room)
        file = TensorFile(taken)
        if file.size <= capacity or not taken:
            return file, rest
        room = min(room - BLOCK, capacity - len(file.head))


def _take(pieces: Sequence[Piece], room: int) -> tuple[list[Piece], list[Piece]]:
    """Splits pieces after at most `room` bytes, between the rows of a piece if need be."""
    taken, rest = [], collections.deque(pieces)
    while rest and rest[0].data.nbytes <= room:
        taken.append(rest.popleft())
        room -= taken[-1].data.nbytes
    if rest and rest[0].box.shape:
        piece, rows = rest[0], rest[0].box.shape[0]
        if (count := room // (piece.data.nbytes // rows)) > 0:
            taken.append(piece.part(piece.box.narrow(0, 0, count)))
            rest[0] = piece.part(piece.box.narrow(0, count, rows - count))
    return taken, list(rest)
