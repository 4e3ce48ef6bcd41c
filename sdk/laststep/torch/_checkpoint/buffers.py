"""Provides the blocks of host memory into which a save copies tensors, and pins them for CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from laststep._telemetry import graph_capture
from laststep.torch._checkpoint.tensors import as_bytes_if_packed, is_flat
from laststep_common.formats.tensor_files import BLOCK, padded

PIN_BYTES = 1 << 30
"""The most memory that one call pins. Pinning blocks the CUDA calls of the whole node."""

_MADV_DONTFORK, _MADV_HUGEPAGE, _MADV_WIPEONFORK = 10, 14, 18
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25  # from Linux 5.14 and 6.1 on
_MAP_FIXED = 0x10
_HUGE_PAGE = 2 << 20
_PAGES_AT_ONCE = 16_384  # few enough that torch starts no threads for them

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_pinning = threading.Lock()


class Buffer:
    """A block of page-aligned host memory into which a save copies tensors."""

    def __init__(self, view: memoryview) -> None:
        self.view = view
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(view, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()
        self._pinned: list[int] = []
        """The address of each chunk that is pinned."""
        self._pinner: threading.Thread | None = None
        # The finalizer holds the memory, which must stay mapped until it is unpinned.
        weakref.finalize(self, _unpin, self._pinned, view, os.getpid()).atexit = False

    def put(self, position: int, data: torch.Tensor) -> None:
        """Copies a tensor into the buffer at the byte offset `position`.

        A copy from CUDA is complete only once the device has been synchronized.
        """
        if is_flat(data):
            ctypes.memmove(self.address + position, data.data_ptr(), data.nbytes)
            return
        # CUDA refuses a copy into memory of which the parts were pinned by different calls.
        for start, part in _within_chunks(position, as_bytes_if_packed(data)):
            target = self.bytes[start : start + part.nbytes].view(part.dtype)
            target.view(part.shape).copy_(part, non_blocking=part.is_cuda)

    def pin(self, device: torch.device) -> None:
        """Pins the memory, so that copies from `device` are fast and asynchronous."""
        _pin(weakref.ref(self), device)

    def start_pinning(self, device: torch.device) -> None:
        """Pins the memory in a thread, unless that has begun already. Copies need not wait."""
        if self._pinner is None:
            # No daemon, since one that is inside torch when Python exits aborts the process.
            self._pinner = threading.Thread(
                target=_pin, args=(weakref.ref(self), device), name="laststep-pin", daemon=False
            )
            with contextlib.suppress(RuntimeError):  # Python is exiting
                self._pinner.start()

    def pin_next_chunk(self, device: torch.device) -> bool:
        """Pins up to `PIN_BYTES` more of the memory, and returns whether to go on."""
        start = len(self._pinned) * PIN_BYTES
        length = min(PIN_BYTES, len(self.view) - start)
        # torch's own pinned allocator rounds sizes up to a power of two.
        with graph_capture.relaxed(), torch.cuda.device(device):
            status = int(_runtime().cudaHostRegister(self.address + start, length, 0))
        if status:
            warnings.warn(
                f"cannot pin the memory for checkpoints (CUDA error {status}), so each save stalls "
                "training for longer. Check the container's limit on locked memory",
                stacklevel=1,
            )
            return False
        self._pinned.append(self.address + start)
        return start + length < len(self.view)

    def touch(self, start: int, length: int) -> None:
        """Makes the kernel allocate a range of a private buffer, to spare a save the faults."""
        for pages in torch.split(self.bytes[start : start + length : BLOCK], _PAGES_AT_ONCE):
            pages.zero_()

    def use_huge_pages(self) -> None:
        """Moves a mapped file's content into huge pages, if the kernel can provide them."""
        _libc.madvise(self.address, len(self.view), _MADV_COLLAPSE)

    def populate(self) -> None:
        """Maps all pages of a file in one call, to spare a save the faults."""
        _libc.madvise(self.address, len(self.view), _MADV_POPULATE_WRITE)


def private_buffer(size: int) -> Buffer:
    """Returns a buffer of anonymous memory, whose content forked processes do not inherit."""
    memory = mmap.mmap(-1, padded(size), flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Otherwise each fork of a DataLoader worker would make the next copy fault on every page.
        for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                memory.madvise(advice)
    return Buffer(memoryview(memory))


def file_buffer(descriptor: int, size: int) -> Buffer:
    """Returns a buffer that maps the first `size` bytes of an open file."""
    # Huge pages need an aligned address, which `mmap.mmap` cannot ask for.
    reserved = size + _HUGE_PAGE
    base = _map(None, reserved, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    address = base + -base % _HUGE_PAGE
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _unmap, base, reserved, os.getpid()).atexit = False
    _map(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
    # A DataLoader worker that inherited the mapping would keep a deleted file's memory in use.
    _libc.madvise(address, size, _MADV_DONTFORK)
    return Buffer(memoryview(memory).cast("B"))


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), "cannot map a file of the memory tier")
    return mapped


def _unmap(address: int, size: int, pid: int) -> None:
    if pid == os.getpid():  # a forked process may have something else at this address
        _libc.munmap(address, size)


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


def _pin(reference: weakref.ref[Buffer], device: torch.device) -> None:
    """Pins a buffer chunk by chunk, and stops early if it is dropped or Python is exiting."""
    while threading.main_thread().is_alive():
        with _pinning:
            if (buffer := reference()) is None or not buffer.pin_next_chunk(device):
                return
            del buffer


def _unpin(addresses: list[int], _: memoryview, pid: int) -> None:
    for address in addresses if pid == os.getpid() else ():
        with graph_capture.relaxed():
            _runtime().cudaHostUnregister(address)


def _within_chunks(position: int, data: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Cuts a tensor that is to lie at `position` into parts that cross no multiple of `PIN_BYTES`.

    It yields each part with its own position.
    """
    while data.nbytes > (room := PIN_BYTES - position % PIN_BYTES):
        row_bytes = data.nbytes // len(data)
        rows = max(1, room // row_bytes)
        yield from _within_chunks(position, data[:rows] if rows > 1 else data[0])
        position, data = position + rows * row_bytes, data[rows:]
    if data.numel():
        yield position, data
