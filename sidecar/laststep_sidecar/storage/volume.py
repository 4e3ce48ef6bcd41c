"""`Files` on a mounted volume. The calls block, so each runs on a thread."""

import asyncio
import contextlib
import mmap
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from zlib_ng import zlib_ng

from laststep.checkpoint import checksum_text
from laststep.protocol import File
from laststep_sidecar.storage.files import MAX_READ_BYTES

_CHUNK_BYTES = 256 << 10  # small enough to be checksummed from a core's own cache


class Volume:
    def __init__(self, root: Path) -> None:
        self._root = root

    async def read(self, name: str) -> bytes | None:
        try:
            return await asyncio.to_thread(_read, self._root / name)
        except FileNotFoundError:
            return None

    async def write(self, name: str, data: bytes) -> None:
        await asyncio.to_thread(_replace, self._root / name, data)

    async def create(self, name: str, data: bytes) -> None:
        with contextlib.suppress(FileExistsError):
            await asyncio.to_thread(_create, self._root / name, data)

    async def delete(self, name: str) -> None:
        await asyncio.to_thread(_delete, self._root, name)

    async def delete_folder(self, folder: str) -> None:
        await asyncio.to_thread(_delete_folder, self._root / folder)

    async def folders(self) -> list[str]:
        return await asyncio.to_thread(_folders, self._root)

    async def sizes(self, folder: str) -> dict[str, int]:
        return await asyncio.to_thread(lambda: dict(_sizes(self._root / folder, "")))

    async def measure(self, name: str) -> File | None:
        try:
            size, crc = await asyncio.to_thread(read_through, self._root / name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return File(name, size, checksum_text(crc))


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_READ_BYTES)


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(path.name + ".tmp")
    draft.unlink(missing_ok=True)
    _write_new(draft, data)
    draft.replace(path)
    _flush_folder(path.parent)
    _flush_folder(path.parent.parent)  # the folder's own name must last too


def _create(path: Path, data: bytes) -> None:
    _write_new(path, data)
    _flush_folder(path.parent)


def _write_new(path: Path, data: bytes) -> None:
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _delete(root: Path, name: str) -> None:
    """Not through a link to a folder: what lies there is another run's."""
    path = root / name
    if path.parent == root or not path.parent.is_symlink():
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
            _flush_folder(path.parent)


def _delete_folder(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.unlink() if path.is_symlink() else shutil.rmtree(path)


def _flush_folder(path: Path) -> None:
    with contextlib.suppress(PermissionError):  # a parent that we may pass through, but not read
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _folders(root: Path) -> list[str]:
    return [entry.name for entry in os.scandir(root) if entry.is_dir()]


def _sizes(folder: Path, prefix: str) -> Iterator[tuple[str, int]]:
    """Regular files only: a link may lead out of the checkpoint, and is never followed."""
    for entry in list(os.scandir(folder)):
        status = entry.stat(follow_symlinks=False)
        if stat.S_ISDIR(status.st_mode):
            yield from _sizes(Path(entry.path), f"{prefix}{entry.name}/")
        elif stat.S_ISREG(status.st_mode):
            yield prefix + entry.name, status.st_size


def read_through(
    path: Path, start: int = 0, length: int = sys.maxsize, crc: int = 0
) -> tuple[int, int]:
    """The size and the CRC-32 of a file, or of a stretch of it."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with os.fdopen(descriptor, "rb", buffering=0) as file:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
        file.seek(start)
        # Aligned to a page: on some processors the kernel's copy is several times slower if not.
        chunk = memoryview(mmap.mmap(-1, _CHUNK_BYTES, flags=mmap.MAP_PRIVATE))
        size = 0
        while size < length and (count := file.readinto(chunk[: length - size])):
            size, crc = size + count, zlib_ng.crc32(chunk[:count], crc)
    return size, crc
