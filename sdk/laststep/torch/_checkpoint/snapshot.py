"""Copies a rank's tensor pieces into host memory, so that training can go on during the write.

Weights and optimizer state on the CPU are *deferred* where that is safe: a thread copies them
during the next forward and backward pass, and the next optimizer step waits for it. Until then a
lazy clone shares each one's memory. If the script writes to the tensor earlier, in whatever way,
torch first moves it to new memory, so the clone keeps the values of the save.

That does not cover what bypasses torch, such as a NumPy view or a CUDA graph. So a tensor is
deferred only if nothing else refers to its memory, and never in a process that uses CUDA. Code that
writes through a bare address, with no reference to the memory, has to keep `tensor.detach()` too.
"""

from __future__ import annotations

import collections
import ctypes
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from laststep.torch._checkpoint.buffers import Buffer
from laststep.torch._checkpoint.file_plan import TensorFile
from laststep.torch._checkpoint.staging import HEADROOM
from laststep.torch._checkpoint.tensors import Piece, is_flat
from laststep_common import host_memory

Target = tuple[TensorFile, Buffer, int]
"""A file, with the buffer that receives its tensors and the byte offset at which they start."""

_SMALLEST_DEFERRED = 256 << 10
_HARMLESS_THREADS = ("laststep", "QueueFeederThread")
"""How the names of the threads begin that are known not to use the model."""

_pending: list[Snapshot] = []
"""The snapshots whose tensors still share their memory with lazy clones."""
_has_stepped = False
"""Whether an optimizer's step has called `before_update` since the last snapshot."""
os.register_at_fork(after_in_child=_pending.clear)


class Snapshot:
    """The copy of a save's tensors in its buffers, with the values that they have at its creation.

    With `may_defer`, a part of the copying may be left to `complete`.
    """

    def __init__(self, targets: Iterable[Target], may_defer: bool) -> None:
        global _has_stepped
        placed = list(_positions(targets))
        pieces = [piece for piece, _, _ in placed]
        may_defer, _has_stepped = may_defer and _may_defer(pieces), False
        self._checked = [
            replace(piece, data=buffer.bytes[at : at + piece.data.nbytes].view(piece.data.dtype))
            for piece, buffer, at in placed
            if piece.allowed is not None and piece.data.is_cpu
        ]
        self._lock = threading.Lock()
        self._moves: collections.deque[tuple[Buffer, int, int, int]] = collections.deque()
        """Each deferred copy: its buffer, its offset there, its source address and its size."""
        self._clones: list[torch.Tensor] = []
        self._storages: list[Any] = []
        deferred = []
        for piece, buffer, position in placed:
            if may_defer and _can_be_deferred(piece):
                # All addresses are read first, since reading one counts as a write after a clone.
                deferred.append((piece.data, buffer, position, piece.data.data_ptr()))
            else:
                buffer.put(position, piece.data)
        synchronize(pieces)
        if deferred:
            _pending.append(self)
        for data, buffer, position, address in deferred:
            if self._protect(data):
                self._moves.append((buffer, position, address, data.nbytes))
            else:
                buffer.put(position, data)

    def complete(self) -> list[Piece]:
        """Copies what was deferred, and returns the copies that are to be checked for NaN."""
        self._copy_deferred()
        return self._checked

    def release(self) -> None:
        """Completes the copy, and gives the tensors their memory back for themselves.

        Only the training thread may call it: an operator that has moved a tensor to new memory may
        still be reading the old, which this frees.
        """
        self._copy_deferred()
        self._clones.clear()
        while self._storages:
            storage = self._storages.pop()
            vars(storage).pop("resize_", None)
            storage.data_ptr()  # ends the sharing, with no copy now that the clone is gone

    def _copy_deferred(self) -> None:
        with self._lock:
            while self._moves:
                buffer, position, address, size = self._moves[0]
                ctypes.memmove(buffer.address + position, address, size)
                self._moves.popleft()  # only now, in case of a KeyboardInterrupt

    def _protect(self, data: torch.Tensor) -> bool:
        """Makes a tensor's present memory keep its values, and returns whether torch could."""
        try:
            self._clones.append(data._lazy_clone())
        except RuntimeError:  # its memory is not from torch's own allocator
            return False
        storage = data.untyped_storage()

        def resize(size: int) -> Any:
            release_tensors()
            return type(storage).resize_(storage, size)

        # torch corrupts a shared storage that is resized, as code that offloads weights does.
        vars(storage)["resize_"] = resize
        self._storages.append(storage)
        return True


def copy_now(targets: Iterable[Target]) -> None:
    """Copies the files' tensors into their buffers, and leaves none of that for later."""
    placed = list(_positions(targets))
    for piece, buffer, position in placed:
        buffer.put(position, piece.data)
    synchronize([piece for piece, _, _ in placed])


def _positions(targets: Iterable[Target]) -> Iterator[tuple[Piece, Buffer, int]]:
    """Yields each piece of the files, with its buffer and its byte offset there."""
    for file, buffer, start in targets:
        position = start
        for piece in file.pieces:
            yield piece, buffer, position
            position += piece.data.nbytes


def release_tensors() -> None:
    """Waits until all deferred tensors are copied, so that they can change at no extra cost."""
    while _pending:
        _pending[0].release()
        del _pending[0]


def before_update() -> None:
    """Makes an optimizer's step wait for the copy, and notes that the script has such steps."""
    global _has_stepped
    _has_stepped = True
    release_tensors()


def synchronize(pieces: Sequence[Piece]) -> None:
    """Waits for every CUDA device that holds one of the pieces."""
    for device in {piece.data.device for piece in pieces if piece.data.is_cuda}:
        torch.cuda.synchronize(device)


def _may_defer(pieces: Sequence[Piece]) -> bool:
    """Returns whether the process is one in which copies can be deferred safely."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return (
        # Without a step that releases the tensors, each update would move them to new memory.
        _has_stepped
        and all(piece.data.is_cpu for piece in pieces)
        and not torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        # Two threads must not both make torch move one tensor.
        and all(map(_is_harmless, others))
        # At worst, the script changes every tensor before the optimizer's step.
        and host_memory.has_room(sum(piece.data.nbytes for piece in pieces), HEADROOM)
    )


def _is_harmless(thread: threading.Thread) -> bool:
    is_tqdms = type(thread).__module__.startswith("tqdm.")
    return is_tqdms or thread.name.startswith(_HARMLESS_THREADS)


def _can_be_deferred(piece: Piece) -> bool:
    if not (piece.unaliased and is_flat(piece.data) and piece.data.nbytes >= _SMALLEST_DEFERRED):
        return False
    # A storage that NumPy has ever seen, or that torch does not own, cannot be resized.
    storage = piece.data.untyped_storage()
    return storage.resizable() and not storage.is_shared()
