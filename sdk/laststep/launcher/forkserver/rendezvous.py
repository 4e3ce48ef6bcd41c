"""Keeps forked ranks from running into the backoff of PyTorch's TCPStore client.

They all start within milliseconds, so some connect to rank 0's TCPStore just before it listens.
PyTorch then sleeps for about half a second, which is longer than all the rest of the restart.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import sys
import time
from typing import Any

from laststep_common.backoff import backoff_seconds

WAIT_SECONDS = 2.0
FIRST_PAUSE_SECONDS = 0.002
LONGEST_PAUSE_SECONDS = 0.02


def avoid_connect_backoff() -> None:
    """Patches PyTorch's rendezvous so that ranks wait for rank 0 to listen before they connect."""
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    if not (create := getattr(module, "_create_c10d_store", None)):
        return

    @functools.wraps(create)
    def create_once_listening(hostname: str, port: int, rank: int, *args: Any, **kw: Any) -> Any:
        if rank != 0:
            wait_for_listener(hostname, port)
        return create(hostname, port, rank, *args, **kw)

    module._create_c10d_store = create_once_listening


def wait_for_listener(host: str, port: int) -> None:
    """Polls until the address accepts a connection, or until `WAIT_SECONDS` have passed.

    It never raises: any further waiting, and the error, are left to PyTorch.
    """
    deadline, failures = time.monotonic() + WAIT_SECONDS, 0
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((host, port), WAIT_SECONDS):
            return
        failures += 1
        time.sleep(backoff_seconds(failures, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS))
