"""Lets the launcher's descendants find out whether their whole pod has received a SIGTERM.

The launcher shows it in its process name. That needs no file and no connection, so it can be read
from a signal handler, and from any child of a rank.
"""

from __future__ import annotations

import os
import time
from pathlib import Path

LAUNCHER_NAME = b"laststep-launch"
TERMINATING_NAME = b"laststep-notice"
SPREAD_SECONDS = 2.0
"""How much later than another process the launcher may get a SIGTERM sent to the whole pod."""
_POLL_SECONDS = 0.01


def is_launcher(pid: int) -> bool:
    """Returns whether the process `pid` is a launcher, going by its name."""
    return _name_and_parent(pid)[0] in (LAUNCHER_NAME, TERMINATING_NAME)


def terminating_launcher() -> int | None:
    """Returns the pid of this process's launcher if that has received a SIGTERM, or else `None`.

    It waits up to `SPREAD_SECONDS` for the launcher to receive one.
    """
    deadline = time.monotonic() + SPREAD_SECONDS
    while time.monotonic() < deadline:
        # From the start each time, since a shell between here and the launcher may be dying.
        pid = os.getppid()
        while pid:
            name, parent = _name_and_parent(pid)
            if name == TERMINATING_NAME:
                return pid
            pid = parent
        time.sleep(_POLL_SECONDS)
    return None


def _name_and_parent(pid: int) -> tuple[bytes, int]:
    """Returns a process's name and its parent's pid, or `(b"", 0)` if the process is gone."""
    try:
        head, _, fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
        return head.partition(b"(")[2], int(fields.split()[1])
    except (OSError, IndexError):
        return b"", 0
