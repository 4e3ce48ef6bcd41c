"""Allocates the staging buffer, the private memory from which a save writes to a disk or volume."""

from __future__ import annotations

import logging
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from laststep.torch._checkpoint.buffers import Buffer, private_buffer
from laststep_common import host_memory
from laststep_common.log_once import LogOnce

_log = logging.getLogger("laststep")

# The share of the container's memory limit that staging leaves free. Before the first step, the
# script has yet to start its DataLoader workers and to fill its optimizer.
HEADROOM, _HEADROOM_BEFORE_TRAINING = 0.1, 0.5


class Staging:
    """Owns a rank's staging buffer, and replaces it when the tensors to save outgrow it."""

    def __init__(self) -> None:
        # Only ever sets up memory, so it cannot get stuck on storage.
        self._reserver = ThreadPoolExecutor(1, "laststep-staging")
        self._buffer: Buffer | None = None
        self._log_once = LogOnce(_log)

    def reserve(
        self, size: int, device: torch.device | None, training: bool = True
    ) -> Future[Buffer | None]:
        """Returns a future for a buffer of `size` bytes, or for `None` if memory has no room.

        The buffer is pinned in the background if a CUDA `device` is given. `training` says whether
        the script has made its first step, and so holds the memory that it needs.
        """
        return self._reserver.submit(self._reserve, size, device, training)

    def release(self) -> None:
        """Frees the buffer, once no write reads it any more."""
        self._buffer = None

    def _reserve(self, size: int, device: torch.device | None, training: bool) -> Buffer | None:
        buffer = self._buffer
        if buffer is None or len(buffer.view) < size:
            self._buffer = None
            # With a little room, so that a growing list of losses does not start this over.
            buffer = private_buffer(size + size // 1024 + (1 << 20))
            headroom = HEADROOM if training else _HEADROOM_BEFORE_TRAINING
            if not host_memory.take(0, len(buffer.view), headroom, buffer.touch):
                if training:
                    self._warn_of_no_memory(size)
                return None
            self._buffer = buffer
        if device is not None:
            buffer.start_pinning(device)
        return buffer

    def _warn_of_no_memory(self, size: int) -> None:
        self._log_once.warning(
            "no memory",
            "A copy of this rank's %d MiB does not fit in the container's memory, so training "
            "waits while each checkpoint is written. To save in the background, raise the "
            "memory limit by that much for each rank of the pod.",
            -(-size >> 20),
        )
