"""Keeps a background thread's CUDA calls from voiding the capture of a CUDA graph.

`torch.cuda.graph` captures in CUDA's global mode. A call such as a wait for an event, or the
pinning of memory, then voids the capture even if another thread makes it, unless that thread is in
the relaxed mode. PyTorch has no function for that mode, so this module calls the driver.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """Puts this thread into the relaxed mode for a block, if the process has loaded CUDA."""
    try:
        exchange = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        exchange = None
    mode = ctypes.c_int(_RELAXED)
    is_exchanged = exchange is not None and exchange(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if exchange and is_exchanged:
            exchange(ctypes.byref(mode))
