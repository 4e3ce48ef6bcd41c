"""Writes a rank's *share* of a checkpoint, which is its tensor pieces.

In the memory tier, the one copy of the tensors is the checkpoint's files. Elsewhere a few threads
write the files in parallel, so one file's checksum overlaps another's I/O. Copying, CRC-32 and
writing all release the GIL.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from laststep.checkpoint import Checkpoint
from laststep.torch._checkpoint import finite, frozen, snapshot
from laststep.torch._checkpoint.buffers import Buffer, private_buffer
from laststep.torch._checkpoint.file_plan import TensorFile, plan_files, with_slack
from laststep.torch._checkpoint.files import (
    THREADS,
    Chunks,
    aligned_chunk,
    link_share,
    write_share,
)
from laststep.torch._checkpoint.frozen import FrozenFile, FrozenWeights
from laststep.torch._checkpoint.pool import Pool, frozen_folder
from laststep.torch._checkpoint.snapshot import Snapshot
from laststep.torch._checkpoint.staging import Staging
from laststep.torch._checkpoint.tensors import Piece
from laststep.torch._checkpoint.threads import BackgroundWrite, require_storage_responding
from laststep_common.formats import shared_memory
from laststep_common.formats.files import rank_folder
from laststep_common.formats.tensor_files import BLOCK, padded
from laststep_common.log_once import LogOnce

_log = logging.getLogger("laststep")

_CHUNK = 8 << 20
_CHUNKS_PER_CHECK = 8
_Write = Callable[[Callable[[], bool]], None]
"""The part of a save that needs no live tensor. It is told whether the save has been cancelled."""


class Writer:
    """Writes one State's saves, through memory that it keeps from save to save."""

    def __init__(self) -> None:
        self._staging = Staging()
        self._frozen = FrozenWeights()
        self._frozen_staging = Staging()
        """The memory from which frozen weights are written, which is freed once they are linked."""
        self._had_frozen = False
        self._memory: Path | None = None
        """The root of the memory tier, if the job's saves may go there and are this State's."""
        self._last: BackgroundWrite | None = None
        self._is_prepared = False
        self._log_once = LogOnce(_log)

    def use_memory_tier(self, memory: Path) -> None:
        """Has this rank's files prepared in the memory tier, and their size announced there.

        A State that a framework's adapter uses for a part of the save never gets this call.
        """
        self._memory = memory

    def prepare(self, share: Sequence[Piece]) -> Future[Any]:
        """Starts to allocate the memory for saves of `share`, and returns a future for that.

        The job calls this at `join`, and again after the first step.
        """
        training, self._is_prepared = self._is_prepared, True
        unchanged, share = self._frozen.separate(share)
        self._had_frozen |= bool(unchanged)
        files, device = plan_files(share), _cuda_device(share)
        size, memory = _starts(files)[-1], self._memory
        if memory is None or (pool := Pool.of(memory)) is None:
            if unchanged and training:
                self._reserve_for_frozen(unchanged)
            return self._staging.reserve(size, device, training)
        unwritten = sum(file.size for file in unchanged)
        if unchanged and training:
            with contextlib.suppress(OSError):  # now, so that a save for a notice need not
                _keep_in_memory(memory, unchanged)
                unwritten = 0
        needed = sum(with_slack(file.size) for file in files) + unwritten
        shared_memory.announce(memory, needed)
        staging, log_once = self._staging, self._log_once

        def fall_back() -> None:
            # Saves then go to the storage until the tier has room for two of them.
            shared_memory.announce(memory, 2 * needed)
            log_once.warning(
                "no room",
                "The memory tier has no room for two copies of this rank's %d MiB, so its saves go "
                "straight to the storage. Raise the container's memory limit to change that.",
                -(-size >> 20),
            )
            staging.reserve(size, device)

        return pool.prepare(files, device, training, fall_back)

    def save(self, checkpoint: Checkpoint, index: Any, share: Sequence[Piece]) -> Future[None]:
        """Writes this rank's tensors and `state.json`, and returns a future for the write.

        `index` is the content of `state.json`, and `share` has the tensor pieces. Normally it
        copies them to host memory and does the rest in the background. If the save is blocking, or
        there is no memory for the copy, it writes before it returns. Cancelling the future abandons
        the write.
        """
        if self._last is not None and not checkpoint.blocking:
            self._last.wait()
            if self._last.abandoned:
                # That write may still read the old buffers.
                self._staging, self._frozen_staging = Staging(), Staging()
            self._last = None
        snapshot.synchronize(share)
        # A device checks its tensors in a small part of the time that it takes to copy them. Those
        # on the host are checked later, in their copies.
        _check_finite(checkpoint, [each for each in share if not each.data.is_cpu])
        unchanged, share = self._frozen.separate(share)
        if self._memory and self._had_frozen and not unchanged:
            _keep_in_memory(self._memory, [])  # frees the files of weights that are trained now
        self._had_frozen |= bool(unchanged)
        write_frozen = self._place_frozen(checkpoint, unchanged) if unchanged else None
        write: _Write | None
        if checkpoint.memory and (pool := Pool.of(checkpoint.memory)):
            write = self._copy_to_pool(pool, checkpoint, index, share, bool(unchanged))
        else:
            write = self._copy_to_staging(checkpoint, index, share, bool(unchanged))
        write = _in_turn(write, write_frozen)
        if checkpoint.blocking or write is None:
            if write is not None:
                write(lambda: False)
            done: Future[None] = Future()
            done.set_result(None)
            return done
        self._last = BackgroundWrite(
            lambda cancelled: write(lambda: cancelled() or checkpoint.superseded.is_set())
        )
        return self._last.future

    def _place_frozen(self, checkpoint: Checkpoint, wanted: Sequence[FrozenFile]) -> _Write | None:
        """Makes this rank's folder, links the frozen files, and returns what writes the rest."""
        if not checkpoint.memory:
            require_storage_responding()
        folder = checkpoint.directory / rank_folder(checkpoint.rank)
        folder.mkdir(parents=True)
        verify: _Write | None = None
        if checkpoint.memory:
            kept = _keep_in_memory(checkpoint.memory, wanted)
            lacking = frozen.link_from(kept, checkpoint, wanted)
        else:
            lacking = self._frozen.link(checkpoint, wanted)
            if _may_defer(checkpoint) and (linked := list(folder.iterdir())):
                verify = functools.partial(self._frozen.verify, linked)
        if not lacking:
            self._frozen_staging.release()
            return verify
        buffer = None if checkpoint.blocking else self._reserve_for_frozen(lacking).result()
        if buffer is None:
            contents = [_from_tensors(file.tensors, _CHUNK) for file in lacking]
        else:
            files = [file.tensors for file in lacking]
            targets = [(file, buffer, at) for file, at in zip(files, _starts(files), strict=False)]
            snapshot.copy_now(targets)
            contents = [_from_buffer(*target) for target in targets]

        def write(is_cancelled: Callable[[], bool]) -> None:
            names = frozen.write(folder, zip(lacking, contents, strict=True), is_cancelled)
            for file, name in zip(lacking, names, strict=True):
                frozen.declare(checkpoint, file, name)

        if buffer is not None:
            return _in_turn(write, verify)
        write(lambda: False)
        return verify

    def _reserve_for_frozen(self, lacking: Sequence[FrozenFile]) -> Future[Buffer | None]:
        files = [file.tensors for file in lacking]
        return self._frozen_staging.reserve(_starts(files)[-1], _cuda_device(files[0].pieces))

    def _copy_to_pool(
        self,
        pool: Pool,
        checkpoint: Checkpoint,
        index: Any,
        share: Sequence[Piece],
        has_folder: bool,
    ) -> _Write:
        """Copies `share` into pool files, and returns what makes those the checkpoint's files."""
        self._staging.release()
        plan = pool.take(share, _cuda_device(share), is_usual=not checkpoint.leaving)
        taken, labels = [each for _, each in plan], [file.label for file, _ in plan]
        try:
            targets = [(file, each.buffer, each.lay_out(file)) for file, each in plan]
            copy = Snapshot(targets, _may_defer(checkpoint))
        except BaseException:
            pool.give_back(taken)
            raise
        if self._memory and not checkpoint.leaving:
            shared_memory.announce(self._memory, sum(each.capacity for each in taken))

        def write(is_cancelled: Callable[[], bool]) -> None:
            try:
                _check_finite(checkpoint, copy.complete())
                paths = [each.path for each in taken]
                link_share(checkpoint, index, paths, labels, is_cancelled, has_folder)
            finally:
                pool.give_back(taken)

        return write

    def _copy_to_staging(
        self, checkpoint: Checkpoint, index: Any, share: Sequence[Piece], has_folder: bool
    ) -> _Write | None:
        """Copies `share` into the staging buffer, and returns what writes the files from there.

        If the save is blocking or there is no memory for the copy, it writes the files from the
        tensors themselves, and returns `None`.
        """
        require_storage_responding()
        files = plan_files(share)
        labels, starts = [file.label for file in files], _starts(files)
        buffer = None
        if not checkpoint.blocking:
            if self._memory and (pool := Pool.of(self._memory)):
                pool.free_spare_files()  # the staging buffer needs their memory
            buffer = self._staging.reserve(starts[-1], _cuda_device(share)).result()
        if buffer is None:
            _check_finite(checkpoint, [each for each in share if each.data.is_cpu])
            chunk = min(_CHUNK, padded(starts[-1] // (32 * THREADS) + 16 * BLOCK))
            direct = [_from_tensors(file, chunk) for file in files]
            write_share(checkpoint, index, direct, labels, has_folder=has_folder)
            return None
        targets = [(file, buffer, start) for file, start in zip(files, starts, strict=False)]
        copy = Snapshot(targets, _may_defer(checkpoint))
        contents = [_from_buffer(*target) for target in targets]

        def write(is_cancelled: Callable[[], bool]) -> None:
            _check_finite(checkpoint, copy.complete())
            write_share(checkpoint, index, contents, labels, is_cancelled, has_folder)

        return write


def _in_turn(first: _Write | None, second: _Write | None) -> _Write | None:
    """Returns what runs both of two writes, of which either may be missing."""
    if first is None or second is None:
        return first or second

    def write(is_cancelled: Callable[[], bool]) -> None:
        first(is_cancelled)
        second(is_cancelled)

    return write


def _keep_in_memory(memory: Path, wanted: Sequence[FrozenFile]) -> Path:
    """Makes this rank's folder of frozen files in the memory tier hold `wanted`, and returns it.

    The folder outlasts a restart in place. Raises `OSError` if the tier has no room.
    """
    folder = frozen_folder(memory)
    folder.mkdir(parents=True, exist_ok=True)
    found = frozen.find(folder, wanted)
    for stale in set(folder.iterdir()).difference(found):
        stale.unlink(missing_ok=True)
    if lacking := [file for file, path in zip(wanted, found, strict=True) if path is None]:
        size = sum(file.size for file in lacking)
        # The pool may have been made for these same weights, if they changed after `join`.
        if not shared_memory.has_room(memory, size) and (pool := Pool.of(memory)):
            pool.free_spare_files()
        frozen.write(folder, [(file, _within_room(memory, file)) for file in lacking])
    return folder


def _within_room(memory: Path, file: FrozenFile) -> Chunks:
    """Yields a frozen file's content, and raises `OSError` once the memory tier has no room."""
    # Again and again, since the pod's other ranks fill the tier at the same time.
    for number, chunk in enumerate(_from_tensors(file.tensors, _CHUNK)):
        if number % _CHUNKS_PER_CHECK == 0 and not shared_memory.has_room(
            memory, file.size - number * _CHUNK
        ):
            raise OSError(
                errno.ENOSPC,
                "the memory tier has no room for this rank's frozen weights. Raise the container's "
                "memory limit",
            )
        yield chunk


def _may_defer(checkpoint: Checkpoint) -> bool:
    """Returns whether a save can afford to have its copy share the CPUs with training."""
    return not checkpoint.blocking and checkpoint.reason != "preemption"


def _check_finite(checkpoint: Checkpoint, pieces: Sequence[Piece]) -> None:
    """Flags the checkpoint as not finite if one of `pieces` has an unexpected NaN or infinity."""
    finite.mark(checkpoint, [(p.name, p.data, p.allowed) for p in pieces if p.allowed is not None])


def _starts(files: Sequence[TensorFile]) -> list[int]:
    """Returns where each file's tensors start in the staging buffer, and then where all end."""
    return [0, *itertools.accumulate(padded(file.data_bytes) for file in files)]


def _cuda_device(share: Sequence[Piece]) -> torch.device | None:
    return next((piece.data.device for piece in share if piece.data.is_cuda), None)


def _from_buffer(file: TensorFile, buffer: Buffer, start: int) -> Chunks:
    """Yields a file's content from the staging buffer, into which it has been copied already."""
    yield aligned_chunk(file.head)
    end = start + file.data_bytes
    for position in range(start, end, _CHUNK):
        size = min(_CHUNK, end - position)
        yield buffer.view[position : position + padded(size)], size


def _parts(pieces: Sequence[Piece], largest: int) -> Iterator[Piece]:
    """Cuts tensor pieces into smaller ones of at most `largest` bytes, and yields those."""
    for piece in pieces:
        for box in piece.box.blocks(largest // piece.data.itemsize):
            yield piece.part(box)


def _from_tensors(file: TensorFile, chunk: int) -> Chunks:
    """Yields a file's content straight from the tensors, through one small buffer."""
    yield aligned_chunk(file.head)
    buffer = private_buffer(chunk + BLOCK)
    if device := _cuda_device(file.pieces):
        buffer.pin(device)
    filled = 0
    for part in _parts(file.pieces, chunk):
        if filled + part.data.nbytes > len(buffer.view):
            whole, filled = filled - filled % BLOCK, filled % BLOCK
            yield buffer.view[:whole], whole
            buffer.view[:filled] = buffer.view[whole : whole + filled]
        buffer.put(filled, part.data)
        snapshot.synchronize([part])
        filled += part.data.nbytes
    yield buffer.view[: padded(filled)], filled
