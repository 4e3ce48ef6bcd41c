"""Tells the launcher that a rank has joined the job, or why the command cannot be attached to.

The notes are lines in a file beside the sidecar's socket. An exit code or a line of output would
not do, since a shell or a launcher such as `trl` may drop either.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from laststep_common.protocol.messages import SOCKET_VARIABLE, printable

_JOINED, _REFUSED = "joined", "refused: "


@dataclass(frozen=True)
class Notes:
    """What this pod's processes have noted in the current attempt."""

    joined: bool
    refusal: str | None
    """The first reason that a process has given for not training, if any."""


def note_joined() -> None:
    """Notes that this process has joined the job."""
    _append(_JOINED)


def note_refusal(reason: str) -> None:
    """Notes why the command must not train, which fails the job."""
    _append(_REFUSED + printable(" ".join(reason.split())))


def read() -> Notes:
    """Returns the notes that have been written in full."""
    lines: list[str] = []
    with contextlib.suppress(FileNotFoundError):
        lines = _path().read_text("utf-8", "replace").split("\n")[:-1]
    refusals = (line.removeprefix(_REFUSED) for line in lines if line.startswith(_REFUSED))
    return Notes(_JOINED in lines, next(refusals, None))


def clear() -> None:
    """Deletes the notes of the last attempt."""
    _path().unlink(missing_ok=True)


def _append(line: str) -> None:
    with _path().open("ab", buffering=0) as file:  # one write, so that ranks' lines do not mix
        file.write(f"{line}\n".encode())


def _path() -> Path:
    return Path(f"{os.environ[SOCKET_VARIABLE]}.attach")
