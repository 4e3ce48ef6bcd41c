"""Implements the storage back end for a mounted volume. The calls block, so each runs on a thread.

No symbolic link below the root is followed: reading or writing through one raises `LinkError`.
"""

import asyncio
import contextlib
import io
import mmap
import os
import shutil
import stat
import sys
from pathlib import Path

from zlib_ng import zlib_ng

from laststep_common.formats.files import checksum_text
from laststep_common.protocol.messages import File
from laststep_sidecar.storage.backends import nofollow
from laststep_sidecar.storage.backends.interface import MAX_READ_BYTES

_CHUNK_BYTES = 256 << 10  # small enough to be checksummed from a core's own cache


class Volume:
    """Implements `StorageBackend` for a folder on a local or network file system."""

    def __init__(self, root: Path) -> None:
        self._root = root

    async def read(self, name: str) -> bytes | None:
        """Returns a file's first `MAX_READ_BYTES` bytes, or `None` if there is no such file."""
        try:
            return await asyncio.to_thread(_read, self._root, name)
        except FileNotFoundError:
            return None

    async def write(self, name: str, data: bytes) -> None:
        """Creates or replaces a file atomically, by renaming a flushed temporary file."""
        await asyncio.to_thread(_replace, self._root, name, data)

    async def create(self, name: str, data: bytes) -> None:
        """Writes a file unless it exists. A crash may leave the file empty."""
        with contextlib.suppress(FileExistsError):
            await asyncio.to_thread(_create, self._root, name, data)

    async def delete(self, name: str) -> None:
        """Deletes a file or a link, if it exists."""
        await asyncio.to_thread(_delete, self._root, name)

    async def delete_folder(self, folder: str) -> None:
        """Deletes a folder with all that is in it. Of a link to a folder, only the link goes."""
        await asyncio.to_thread(_delete_folder, self._root, folder)

    async def folders(self) -> list[str]:
        """Returns the names of the folders and links directly under the root."""
        return await asyncio.to_thread(_folders, self._root)

    async def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of every regular file below a folder, by its name within that folder."""
        return await asyncio.to_thread(_sizes, self._root, folder)

    async def measure(self, name: str) -> File | None:
        """Reads a whole file and returns its size and checksum, or `None` if it does not exist."""
        try:
            size, crc = await asyncio.to_thread(_measure, self._root, name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return File(name, size, checksum_text(crc))


def _read(root: Path, name: str) -> bytes:
    with io.BufferedReader(nofollow.open_file(root, name)) as file:
        return file.read(MAX_READ_BYTES)


def _replace(root: Path, name: str, data: bytes) -> None:
    parent, _, last = name.rpartition("/")
    draft = last + ".tmp"
    with nofollow.folder(root, parent) as place:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=place)
        _write_new(place, draft, data)
        os.replace(draft, last, src_dir_fd=place, dst_dir_fd=place)
        nofollow.flush_folder(place)
    # The folder's own name must last too.
    above = (root, parent.rpartition("/")[0]) if parent else (root.parent, "")
    with contextlib.suppress(PermissionError), nofollow.folder(*above) as place:
        nofollow.flush_folder(place)


def _create(root: Path, name: str, data: bytes) -> None:
    parent, _, last = name.rpartition("/")
    with nofollow.folder(root, parent) as place:
        _write_new(place, last, data)
        nofollow.flush_folder(place)


def _write_new(place: int, name: str, data: bytes) -> None:
    with nofollow.create_file(place, name) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _delete(root: Path, name: str) -> None:
    """Deletes a file or a link, unless its path leads through a link to a folder."""
    parent, _, last = name.rpartition("/")
    with (
        contextlib.suppress(FileNotFoundError, nofollow.LinkError),
        nofollow.folder(root, parent) as place,
    ):
        os.unlink(last, dir_fd=place)
        nofollow.flush_folder(place)


def _delete_folder(root: Path, name: str) -> None:
    parent, _, last = name.rpartition("/")
    with (
        contextlib.suppress(FileNotFoundError, nofollow.LinkError),
        nofollow.folder(root, parent) as place,
    ):
        if stat.S_ISLNK(os.stat(last, dir_fd=place, follow_symlinks=False).st_mode):
            os.unlink(last, dir_fd=place)
        else:
            shutil.rmtree(last, dir_fd=place)


def _folders(root: Path) -> list[str]:
    """Lists folders and links, so that a link in a checkpoint's place is noticed, not skipped."""
    return [e.name for e in os.scandir(root) if e.is_symlink() or e.is_dir(follow_symlinks=False)]


def _sizes(root: Path, folder: str) -> dict[str, int]:
    found = nofollow.walk(root, folder)
    return {name: status.st_size for name, status in found if stat.S_ISREG(status.st_mode)}


def _measure(root: Path, name: str) -> tuple[int, int]:
    with nofollow.open_file(root, name) as file:
        return read_through(file)


def read_through(
    file: io.FileIO, start: int = 0, length: int = sys.maxsize, crc: int = 0
) -> tuple[int, int]:
    """Returns the size and the CRC-32 of a file, or of a stretch of it."""
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
    file.seek(start)
    # Aligned to a page: on some processors the kernel's copy is several times slower if not.
    chunk = memoryview(mmap.mmap(-1, _CHUNK_BYTES, flags=mmap.MAP_PRIVATE))
    size = 0
    while size < length and (count := file.readinto(chunk[: length - size])):
        size, crc = size + count, zlib_ng.crc32(chunk[:count], crc)
    return size, crc
