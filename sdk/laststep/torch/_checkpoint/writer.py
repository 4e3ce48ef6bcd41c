"""Writes a rank's *share* of a checkpoint, which is its tensor pieces, at the disk's speed.

The share is cut into files that a few threads write in parallel, so one file's checksum overlaps
another's I/O. Copying, CRC-32 and writing all release the GIL.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import torch

from laststep.checkpoint import Checkpoint
from laststep.torch._checkpoint import finite
from laststep.torch._checkpoint.files import (
    THREADS,
    Chunks,
    aligned_chunk,
    tensor_file,
    write_share,
)
from laststep.torch._checkpoint.staging import Buffer, Staging
from laststep.torch._checkpoint.tensors import CODES, Piece, split_evenly
from laststep.torch._checkpoint.threads import BackgroundWrite, require_storage_responding
from laststep_common.formats.shared_memory import Copy, stamp_of
from laststep_common.formats.tensor_files import BLOCK, header, padded

_CHUNK = 8 << 20
_SMALLEST_FILE = 32 << 20
_MIN_PRIVATE_FILE = 1 << 20
_LARGEST_FILE = 2 << 30


class Writer:
    """Writes one State's saves through a staging buffer, which it keeps from save to save."""

    def __init__(self) -> None:
        self._staging = Staging()
        self._last: BackgroundWrite | None = None

    def prepare(self, share: Sequence[Piece]) -> None:
        """Starts to allocate a staging buffer for `share`, unless a write is using the buffer."""
        if self._last is None or not self._last.running:
            self._staging.prepare(_staged_size(_plan_files(share)), _cuda_device(share))

    def save(self, checkpoint: Checkpoint, index: Any, share: Sequence[Piece]) -> Future[None]:
        """Writes this rank's tensors and `state.json`, and returns a future for the write.

        `index` is the content of `state.json`, and `share` has the tensor pieces. Normally it
        copies them to the staging buffer and writes in the background. If the save is blocking, or
        there is no memory for the copy, it writes before it returns. Cancelling the future abandons
        the write.
        """
        if self._last is not None and not checkpoint.blocking:
            self._last.wait()
            if self._last.abandoned:
                self._staging = Staging()  # that write may still read the old one
            self._last = None
        require_storage_responding()
        files = _plan_files(share)
        private = [all(piece.private for piece in pieces) for pieces in files]
        _synchronize(share)
        # A device checks its tensors in a small part of the time that it takes to copy them. Those
        # on the host are checked later, in their copies, unless training waits for the write.
        _check_finite(
            checkpoint, [each for each in share if checkpoint.blocking or not each.data.is_cpu]
        )
        if checkpoint.blocking:
            self._write_now(checkpoint, index, files, private, _cuda_device(share))
            done: Future[None] = Future()
            done.set_result(None)
            return done
        buffer = self._staging.reserve(_staged_size(files), _cuda_device(share)).result()
        if buffer is None:  # no memory for a copy, so training waits for the write
            unstaged: Future[None] = Future()
            try:
                _check_finite(checkpoint, [each for each in share if each.data.is_cpu])
                self._write_now(checkpoint, index, files, private, _cuda_device(share))
                unstaged.set_result(None)
            except OSError as error:  # as from a background write, which fails only the save
                unstaged.set_exception(error)
            return unstaged
        buffer.withdraw()
        regions, copies = _regions(files), []
        for region, pieces in zip(regions, files, strict=True):
            position = region.start
            for piece in pieces:
                buffer.put(position, piece.data)
                end = position + piece.data.nbytes
                if piece.allowed is not None and piece.data.is_cpu:
                    copies.append(
                        replace(piece, data=buffer.bytes[position:end].view(piece.data.dtype))
                    )
                position = end
        _synchronize(share)

        def write(cancelled: Callable[[], bool]) -> None:
            def is_cancelled() -> bool:
                return cancelled() or checkpoint.superseded.is_set()

            _check_finite(checkpoint, copies)
            contents = [_chunks_in_buffer(region, buffer) for region in regions]
            write_share(checkpoint, index, contents, private, is_cancelled)
            _offer_to_memory_tier(checkpoint, regions, buffer)

        self._last = BackgroundWrite(write)
        return self._last.future

    def _write_now(
        self,
        checkpoint: Checkpoint,
        index: Any,
        files: list[list[Piece]],
        private: Sequence[bool],
        device: torch.device | None,
    ) -> None:
        """Writes the files while training waits, and allocates no staging buffer.

        If a buffer is ready in the memory tier, the data passes through it, which leaves a copy
        there for a restarted rank.
        """
        size, last = _staged_size(files), self._last
        busy = last is not None and (last.abandoned or not last.future.done())
        buffer = None if busy else self._staging.ready_in_memory_tier(size, device)
        if buffer is None:
            chunk = min(_CHUNK, padded(size // (32 * THREADS) + 16 * BLOCK))
            write_share(
                checkpoint,
                index,
                [_chunks_from_tensors(pieces, chunk) for pieces in files],
                private,
            )
            return
        buffer.withdraw()
        regions = _regions(files)
        contents = [
            _chunks_through_buffer(*each, buffer) for each in zip(files, regions, strict=True)
        ]
        try:
            write_share(checkpoint, index, contents, private)
        except BaseException:
            self._staging = Staging()  # after an interrupt, the threads are still filling it
            raise
        _offer_to_memory_tier(checkpoint, regions, buffer)


@dataclass
class _Region:
    """The byte range of the staging buffer that holds the tensor data of one checkpoint file."""

    entries: list[Any]
    start: int
    end: int

    @functools.cached_property
    def head(self) -> bytes:
        """The safetensors header of the region's file."""
        return header(self.entries)


def _check_finite(checkpoint: Checkpoint, pieces: Sequence[Piece]) -> None:
    """Flags the checkpoint as not finite if one of `pieces` has an unexpected NaN or infinity."""
    finite.mark(checkpoint, [(p.name, p.data, p.allowed) for p in pieces if p.allowed is not None])


def _regions(files: list[list[Piece]]) -> list[_Region]:
    """Assigns each file, given as its tensor pieces, an aligned range of the staging buffer."""
    regions, start = [], 0
    for pieces in files:
        end = start + sum(piece.data.nbytes for piece in pieces)
        regions.append(_Region(_entries(pieces), start, end))
        start = padded(end)
    return regions


def _offer_to_memory_tier(
    checkpoint: Checkpoint, regions: Sequence[_Region], buffer: Buffer
) -> None:
    """Records which files the staging buffer holds, so that a restarted rank can load from memory.

    It does nothing unless the buffer is in the memory tier.
    """
    if buffer.slot and checkpoint.uuid:
        paths = (tensor_file(checkpoint, number) for number in range(len(regions)))
        copies = (
            Copy(path, each.head, each.start, each.end - each.start, stamp_of(path))
            for path, each in zip(paths, regions, strict=True)
        )
        buffer.slot.offer(checkpoint.uuid, copies)


def _plan_files(share: Sequence[Piece]) -> list[list[Piece]]:
    """Divides the tensor pieces that this rank writes into one list for each file.

    Pieces that only this rank reads back go into separate files, unless they are tiny, so that
    other pods need not download them.
    """
    private = [piece for piece in share if piece.private]
    if sum(piece.data.nbytes for piece in private) < _MIN_PRIVATE_FILE:
        return _cut_into_files(share)
    return _cut_into_files([piece for piece in share if not piece.private]) + _cut_into_files(
        private
    )


def _cut_into_files(share: Sequence[Piece]) -> list[list[Piece]]:
    """Divides tensor pieces into files of about equal size, for threads to write in parallel."""
    size = sum(piece.data.nbytes for piece in share)
    count = max(1, min(2 * THREADS, size // _SMALLEST_FILE), -(-size // _LARGEST_FILE))
    # The widest type first keeps every tensor aligned, as safetensors allows no gaps.
    return [
        sorted(run, key=lambda piece: -piece.data.itemsize)
        for run in split_evenly(share, count)
        if run
    ]


def _staged_size(files: list[list[Piece]]) -> int:
    return sum(padded(sum(piece.data.nbytes for piece in pieces)) for pieces in files)


def _cuda_device(share: Sequence[Piece]) -> torch.device | None:
    return next((piece.data.device for piece in share if piece.data.is_cuda), None)


def _synchronize(share: Sequence[Piece]) -> None:
    """Waits for every CUDA device that holds one of the pieces."""
    for device in {piece.data.device for piece in share if piece.data.is_cuda}:
        torch.cuda.synchronize(device)


def _entries(pieces: Sequence[Piece]) -> list[Any]:
    """Returns each piece's name, dtype code and place in its tensor, for a safetensors header."""
    return [(piece.name, CODES[piece.data.dtype], piece.box) for piece in pieces]


def _chunks_in_buffer(region: _Region, buffer: Buffer) -> Chunks:
    """Yields a file's content from the staging buffer, into which it has been copied already."""
    yield aligned_chunk(region.head)
    for position in range(region.start, region.end, _CHUNK):
        size = min(_CHUNK, region.end - position)
        yield buffer.view[position : position + padded(size)], size


def _chunks_through_buffer(pieces: Sequence[Piece], region: _Region, buffer: Buffer) -> Chunks:
    """Yields a file's bytes in chunks, and copies each from its tensors to the staging buffer.

    Once the file is written, its `region` of the buffer therefore holds a full copy of the data.
    """
    yield aligned_chunk(region.head)
    written = filled = region.start
    for part in _parts(pieces, _CHUNK):
        buffer.put(filled, part.data)
        _synchronize([part])
        filled += part.data.nbytes
        if filled - written >= _CHUNK:
            whole = filled - filled % BLOCK
            yield buffer.view[written:whole], whole - written
            written = whole
    yield buffer.view[written : padded(filled)], filled - written


def _parts(pieces: Sequence[Piece], largest: int) -> Iterator[Piece]:
    """Cuts tensor pieces into smaller ones of at most `largest` bytes, and yields those."""
    for piece in pieces:
        for box in piece.box.blocks(largest // piece.data.itemsize):
            yield piece.part(box)


def _chunks_from_tensors(pieces: Sequence[Piece], chunk: int) -> Chunks:
    """Yields a file's content straight from the tensors, through one small buffer."""
    yield aligned_chunk(header(_entries(pieces)))
    buffer = Buffer(chunk + BLOCK, _cuda_device(pieces))
    filled = 0
    for part in _parts(pieces, chunk):
        if filled + part.data.nbytes > len(buffer.view):
            whole, filled = filled - filled % BLOCK, filled % BLOCK
            yield buffer.view[:whole], whole
            buffer.view[:filled] = buffer.view[whole : whole + filled]
        buffer.put(filled, part.data)
        _synchronize([part])
        filled += part.data.nbytes
    yield buffer.view[: padded(filled)], filled
