"""Allocates the staging buffer, the host memory into which a save copies a rank's tensors.

If the pod's memory tier has room, the buffer lies there, and so outlives the process.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import mmap
import sys
import warnings
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from laststep.torch._checkpoint.tensors import is_flat
from laststep_common import host_memory
from laststep_common.formats.shared_memory import Slot
from laststep_common.formats.tensor_files import BLOCK, padded
from laststep_common.log_once import LogOnce

_log = logging.getLogger("laststep")

_MADV_HUGEPAGE, _MADV_WIPEONFORK, _MADV_COLLAPSE, _MAP_FIXED = 14, 18, 25, 0x10
_HUGE_PAGE = 2 << 20
_PAGES_AT_ONCE = 16_384  # few enough that torch starts no threads for them
# The share of the container's memory limit that staging leaves free. Before the first step, the
# script has yet to start its DataLoader workers and to fill its optimizer.
_HEADROOM, _HEADROOM_BEFORE_TRAINING = 0.1, 0.5


class Buffer:
    """A block of page-aligned host memory into which a save copies tensors to write them.

    It is pinned if a CUDA `device` is given. It maps `slot`, this rank's file in the memory tier,
    if there is room, and is private memory otherwise. Raises `MemoryError` if less than the
    fraction `headroom` of the container's memory would stay free.
    """

    def __init__(
        self,
        size: int,
        device: torch.device | None = None,
        slot: Slot | None = None,
        headroom: float = 0.0,
    ) -> None:
        size = padded(size)
        descriptor = slot.allocate(size, headroom) if slot else None
        self.slot = None if descriptor is None else slot
        self.view = _private(size) if descriptor is None else _shared(descriptor, size)
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(self.view, dtype=torch.uint8)
        if self.slot is None and not host_memory.take(0, size, headroom, self.touch):
            raise MemoryError
        self.device = device
        if device is not None:
            self._pin(device)

    def _pin(self, device: torch.device) -> None:
        """Pins the memory, so that copies from `device` are fast and asynchronous."""
        # torch's own pinned allocator rounds sizes up to a power of two.
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with torch.cuda.device(device):
            status = int(runtime.cudaHostRegister(self.bytes.data_ptr(), len(self.view), 0))
        if status:
            warnings.warn(
                f"cannot pin the staging buffer (CUDA error {status}), so each save stalls "
                "training for longer. Check the container's limit on locked memory",
                stacklevel=1,
            )
        else:
            pinned = self.bytes
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(pinned.data_ptr()))

    def fits(self, size: int, device: torch.device | None) -> bool:
        """Returns whether the buffer holds `size` bytes and was made for copies from `device`."""
        return size <= len(self.view) and device == self.device

    def touch(self, start: int, length: int) -> None:
        """Makes the kernel allocate a range of the buffer's pages now, to spare a save the faults.

        The content stays the same, since the buffer may still hold the last checkpoint.
        """
        for pages in torch.split(self.bytes[start : start + length : BLOCK], _PAGES_AT_ONCE):
            pages.add_(0)

    def withdraw(self) -> None:
        """Marks the checkpoint copy in this buffer as invalid, so that no restarted rank loads it.

        Call it before `put` overwrites that copy.
        """
        if self.slot:
            self.slot.withdraw()

    def put(self, position: int, data: torch.Tensor) -> None:
        """Copies a tensor into the buffer at the byte offset `position`.

        A copy from CUDA is complete only once the device has been synchronized.
        """
        if is_flat(data):
            ctypes.memmove(self.bytes.data_ptr() + position, data.data_ptr(), data.nbytes)
        else:
            target = self.bytes[position : position + data.nbytes].view(data.dtype)
            target.view(data.shape).copy_(data, non_blocking=data.is_cuda)


def _private(size: int) -> memoryview:
    """Maps `size` bytes of anonymous memory that forked processes do not inherit."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Otherwise each fork of a DataLoader worker would make the next copy fault on every page.
        for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                memory.madvise(advice)
    return memoryview(memory)


def _shared(descriptor: int, size: int) -> memoryview:
    """Maps a file of the memory tier, in huge pages if the kernel can provide them."""
    # Direct writes from small pages are far slower.
    # Huge pages need an aligned address, which `mmap.mmap` cannot ask for.
    room = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(room))
    skip = -base % _HUGE_PAGE
    address, length = ctypes.c_void_p(base + skip), ctypes.c_size_t(size)
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if libc.mmap(address, length, protection, flags, descriptor, ctypes.c_long(0)) == -1:
        raise OSError(ctypes.get_errno(), "cannot map the staging buffer")
    libc.madvise(address, length, _MADV_COLLAPSE)  # from Linux 6.1 on
    return memoryview(room)[skip : skip + size]


class Staging:
    """Owns a rank's staging buffer, and replaces it when the tensors to save outgrow it."""

    def __init__(self) -> None:
        # Only ever sets up memory, so it cannot get stuck on storage.
        self._reserver = ThreadPoolExecutor(1, "laststep-staging")
        self._reserved: Future[Buffer | None] | None = None
        self._buffer: Buffer | None = None
        self._had_slot = False
        self._log_once = LogOnce(_log)

    def prepare(self, size: int, device: torch.device | None) -> None:
        """Starts to allocate the buffer ahead of a save.

        The job calls this at `join`, and again after the first step.
        """
        headroom = _HEADROOM if self._reserved else _HEADROOM_BEFORE_TRAINING
        self.reserve(size, device, headroom)

    def reserve(
        self, size: int, device: torch.device | None, headroom: float = _HEADROOM
    ) -> Future[Buffer | None]:
        """Returns a future for a buffer of `size` bytes, or for `None` if memory has no room."""
        self._reserved = None  # it would keep a buffer that is being replaced
        self._reserved = self._reserver.submit(self._reserve, size, device, headroom)
        return self._reserved

    def ready_in_memory_tier(self, size: int, device: torch.device | None) -> Buffer | None:
        """Returns the staging buffer if it is already allocated in the memory tier, or else `None`.

        The buffer must also hold `size` bytes and suit copies from `device`. This never waits.
        """
        buffer = self._buffer if self._reserved and self._reserved.done() else None
        usable = buffer and buffer.slot and buffer.slot.ours and buffer.fits(size, device)
        return buffer if usable else None

    def _reserve(self, size: int, device: torch.device | None, headroom: float) -> Buffer | None:
        """Returns the present staging buffer if it holds `size` bytes, and else allocates another.

        It runs in a background thread, and returns `None` if memory has no room.
        """
        # An abandoned write keeps its slot of the memory tier until it ends. Moving the buffer into
        # that slot afterwards frees the private memory that stood in for it.
        freed = None if self._had_slot else Slot.claim()
        if freed or self._buffer is None or not self._buffer.fits(size, device):
            slot = freed or (self._buffer and self._buffer.slot) or Slot.claim()
            self._buffer, self._had_slot = None, slot is not None
            try:
                # With a little room, so that a growing list of losses does not start this over.
                self._buffer = Buffer(size + size // 1024 + (1 << 20), device, slot, headroom)
            except MemoryError:
                if headroom == _HEADROOM:
                    self._warn_of_no_memory(size)
                return None
            if self._buffer.slot:
                self._buffer.touch(0, size)
            elif slot:
                _log.warning(
                    "The memory tier has no room for this rank's %d MiB, so a restart will read "
                    "them from storage.",
                    -(-size >> 20),
                )
        return self._buffer

    def _warn_of_no_memory(self, size: int) -> None:
        self._log_once.warning(
            "no memory",
            "A copy of this rank's %d MiB does not fit in the container's memory, so training "
            "waits while each checkpoint is written. To save in the background, raise the "
            "memory limit by that much for each rank of the pod.",
            -(-size >> 20),
        )
