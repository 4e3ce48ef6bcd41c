"""Manages the temporary folder that holds the best checkpoint outside a TrainingJob.

The ranks share the folder, and the last to exit deletes it. Each rank holds a lock on a file of its
own there, so a later run can see that the ranks on its host were killed, and delete what they left.
"""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing.util
import os
import shutil
import socket
import tempfile
from pathlib import Path

VARIABLE = "LASTSTEP_TMPDIR"
"""The environment variable that names where to create the temporary folder."""
_PREFIX = ".laststep-best-"
_USERS = "users"


def parents() -> list[str]:
    """Returns the places in which to try to create the temporary folder, in order."""
    # A cluster's machines often share the working directory.
    chosen = os.environ.get(VARIABLE)
    return [chosen] if chosen else [tempfile.gettempdir(), os.curdir]


def create(parent: str) -> str:
    """Creates a temporary folder in `parent`, after deleting any that killed runs left there."""
    for folder in Path(parent).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            _delete_if_abandoned(folder)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).absolute()
    (folder / _USERS).mkdir()
    return str(folder)


def use(folder: Path, rank: int) -> None:
    """Registers this rank as a user of the temporary `folder`, until the process exits.

    Raises `OSError` if this host does not have the folder.
    """
    draft, mark = folder / f"rank-{rank}", folder / _USERS / f"{rank}@{socket.gethostname()}"
    descriptor = os.open(draft, os.O_CREAT | os.O_RDWR, 0o600)
    with contextlib.suppress(OSError):  # without locks, only an orderly exit cleans up
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    draft.rename(mark)
    # Unlike `atexit`, this also runs in a rank that `multiprocessing` has started.
    multiprocessing.util.Finalize(None, _leave, (descriptor, mark), exitpriority=0)


def _leave(descriptor: int, mark: Path) -> None:
    """Unregisters this rank from the temporary folder, and deletes the folder if it was the last.

    `mark` is the rank's lock file in that folder, and `descriptor` holds the lock.
    """
    os.close(descriptor)
    with contextlib.suppress(OSError):
        mark.unlink()
        _delete_unless_used(mark.parent.parent)


def _delete_unless_used(folder: Path) -> None:
    """Deletes the temporary checkpoint folder, or raises `OSError` if a rank still uses it."""
    (folder / _USERS).rmdir()
    shutil.rmtree(folder, ignore_errors=True)


def _delete_if_abandoned(folder: Path) -> None:
    """Deletes a temporary checkpoint folder that a killed run has left behind on this host.

    The folder stays if a rank still holds its lock file there, or if a rank on another host has
    registered. In those cases this may raise `OSError`.
    """
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        return
    host = socket.gethostname()
    marks = [mark for mark in (folder / _USERS).iterdir() if mark.name.endswith(f"@{host}")]
    for mark in marks:
        with mark.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        mark.unlink()
    if marks:
        _delete_unless_used(folder)
