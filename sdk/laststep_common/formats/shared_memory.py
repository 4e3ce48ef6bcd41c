"""Implements the memory tier, in which a rank's staging buffer is a file in RAM that outlives it.

Each rank of a pod has a *slot*: that file, and at times a *label*, which says that the file holds
copies of certain files of a certain checkpoint. The label is written last and withdrawn first, so a
partial or overwritten copy never has one. Readers hold a shared lock on the label, which the owner
waits for before it overwrites anything. Ranks load only what the sidecar has verified.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from laststep_common import host_memory
from laststep_common.protocol.messages import RUN_FOLDER

FOLDER_VARIABLE = "LASTSTEP_MEMORY"
"""The environment variable that names the memory tier's folder. An empty value turns it off."""
POD_FOLDER = f"{RUN_FOLDER}/memory"
SHARED_MEMORY = Path("/dev/shm")

_SUFFIXES = _LABEL, _VERIFIED, _DRAFT, _STAGING = [
    f".laststep-{part}" for part in ("label", "verified", "draft", "staging")
]


def folder() -> Path | None:
    """Returns the memory tier's folder, or `None` if the tier is turned off."""
    name = os.environ.get(FOLDER_VARIABLE, POD_FOLDER)
    return Path(name) if name else None


@dataclass(frozen=True)
class Copy:
    """The memory tier's copy of the checkpoint file `original`.

    The copy is the bytes of `head`, followed by `length` bytes of a rank's staging buffer from the
    offset `start`.
    """

    original: Path
    head: bytes
    start: int
    length: int
    stamp: tuple[int, int]
    """The size and modification time that the original had when it was written."""


def stamp_of(path: Path) -> tuple[int, int]:
    """Returns a file's size and its modification time in nanoseconds."""
    # Opening it makes a network file system ask its server.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return status.st_size, status.st_mtime_ns


class Slot:
    """One rank's file in the memory tier, which this object locks until it is dropped."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._label, self._descriptor = path.with_suffix(_LABEL), descriptor
        self._size, self._pid = 0, os.getpid()
        # Not at exit, when a write may still be reading the memory.
        weakref.finalize(self, _release, descriptor, self._pid).atexit = False

    @classmethod
    def claim(cls) -> Slot | None:
        """Locks and returns this rank's memory tier file, or `None` if it is unavailable."""
        if (place := folder()) is None:
            return None
        path = place / f"{os.environ.get('LOCAL_RANK', '0')}{_STAGING}"
        try:
            place.mkdir(0o700, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError:
            return None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            return None
        return cls(path, descriptor)

    @property
    def ours(self) -> bool:
        """Whether this process locked the memory tier file, and did not inherit it in a fork."""
        return self._pid == os.getpid()

    def allocate(self, size: int, headroom_share: float) -> int | None:
        """Grows the memory tier file to `size` bytes, and returns a descriptor to map.

        The content is kept. `headroom_share` is the share of the container's memory limit that must
        stay free. If there is no room, the file is emptied and the result is `None`.
        """
        descriptor = self._descriptor
        with contextlib.suppress(OSError):
            held = os.fstat(descriptor).st_size
            # A page that the file system could not supply later would be a SIGBUS.
            fill = functools.partial(os.posix_fallocate, descriptor)
            filled = self._has_room(size - held) and host_memory.take(
                held, size, headroom_share, fill
            )
            if filled and self._has_room(0):  # the other ranks have been taking theirs meanwhile
                self._size = size
                return descriptor
        self.withdraw()
        os.ftruncate(descriptor, 0)
        return None

    def _has_room(self, wanted: int) -> bool:
        """Returns whether the memory tier's file system has `wanted` more bytes to give."""
        # Half of /dev/shm is left to DataLoader workers and to NCCL.
        space = os.fstatvfs(self._descriptor)
        contended = self._label.is_relative_to(SHARED_MEMORY)
        available = space.f_bavail - (space.f_blocks // 2 if contended else 0)
        return available * space.f_frsize >= max(wanted, 0)

    def withdraw(self) -> None:
        """Marks this rank's in-memory copy of the last save as invalid, so that it can be reused.

        It waits for current readers, and deletes the label file that describes the copy. Call it
        before changing the staging buffer.
        """
        with contextlib.suppress(FileNotFoundError), _locked(self._label, fcntl.LOCK_EX):
            self._label.unlink()

    def offer(self, uuid: str, copies: Iterable[Copy]) -> None:
        """Announces that this rank's staging buffer holds these copies of a checkpoint's files.

        Call it once the copies are complete. It lists them in a label file, and if that cannot be
        written, readers simply find no copy.
        """
        draft = self._label.with_suffix(_DRAFT)
        with contextlib.suppress(OSError):
            os.ftruncate(self._descriptor, self._size)  # an earlier rank's share may be larger
            files = [
                [str(c.original), c.head.decode("latin-1"), c.start, c.length, *c.stamp]
                for c in copies
            ]
            draft.write_text(json.dumps({"uuid": uuid, "files": files}))
            draft.replace(self._label)


@dataclass(frozen=True)
class Offer:
    """The in-memory copies of a checkpoint's files that one rank has left for a fast resume.

    `staging` is the file in RAM that holds them, and `uuid` identifies the checkpoint.
    """

    uuid: str
    staging: Path
    copies: tuple[Copy, ...]

    @property
    def verified(self) -> bool:
        """Whether the sidecar has checked these copies against the checkpoint's checksums."""
        try:
            return self.staging.with_suffix(_VERIFIED).read_bytes() == self.uuid.encode()
        except OSError:
            return False

    def mark_verified(self) -> None:
        """Records that the copies match the checkpoint's checksums, so that ranks may load them."""
        # The sidecar calls this, and must not write through a link that has the file's name.
        path = self.staging.with_suffix(_VERIFIED)
        path.unlink(missing_ok=True)
        with path.open("x") as file:
            file.write(self.uuid)

    def discard(self) -> None:
        """Makes these in-memory copies unavailable, by deleting the label file that lists them."""
        self.staging.with_suffix(_LABEL).unlink(missing_ok=True)


@contextlib.contextmanager
def offers(place: Path | None, uuid: str) -> Iterator[list[Offer]]:
    """Yields each rank's copies of the checkpoint `uuid` in the memory tier's folder, `place`.

    Nothing overwrites the copies until the block ends.
    """
    with contextlib.ExitStack() as locks:
        found = []
        for label in sorted(place.glob(f"*{_LABEL}")) if place and uuid else ():
            with (
                contextlib.suppress(OSError, ValueError, TypeError, KeyError, OverflowError),
                contextlib.ExitStack() as lock,
            ):
                descriptor = lock.enter_context(_locked(label, fcntl.LOCK_SH))
                if copies := _copies(descriptor, uuid):
                    found.append(Offer(uuid, label.with_suffix(_STAGING), copies))
                    locks.push(lock.pop_all())
        yield found


def clear(place: Path | None) -> None:
    """Deletes the memory tier's files in `place`, once the worker has no more ranks to run."""
    if place is not None:
        with contextlib.suppress(OSError):
            for suffix in _SUFFIXES:
                for path in place.glob(f"*{suffix}"):
                    path.unlink()
            place.rmdir()


def _copies(descriptor: int, uuid: str) -> tuple[Copy, ...]:
    """Returns the copies that an open label file lists, if they are of the checkpoint `uuid`."""
    status = os.fstat(descriptor)
    label = json.loads(os.read(descriptor, status.st_size))
    # With no links, it was withdrawn while we waited for the lock.
    if not status.st_nlink or label["uuid"] != uuid:
        return ()
    return tuple(
        Copy(Path(name), str(head).encode("latin-1"), int(start), int(length), (size, time))
        for name, head, start, length, size, time in label["files"]
    )


@contextlib.contextmanager
def _locked(path: Path, mode: int) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    pid = os.getpid()
    try:
        fcntl.flock(descriptor, mode)
        yield descriptor
    finally:
        _release(descriptor, pid)


def _release(descriptor: int, pid: int) -> None:
    # Forked loader workers share the lock: closing would not end it, and they must not end it.
    if pid == os.getpid():
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
