"""Creates a rank's files in a checkpoint's folder, and declares them.

Writes come from aligned memory and use direct I/O where the file system allows, which saves a copy
and keeps checkpoints out of the pod's page cache.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import json
import mmap
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from laststep.checkpoint import Checkpoint
from laststep.torch._checkpoint.file_plan import Label
from laststep.torch._checkpoint.threads import run_in_threads
from laststep_common.formats.files import checksum_text, rank_folder
from laststep_common.formats.tensor_files import INDEX, padded, tensor_file
from laststep_common.protocol.messages import File

THREADS = 4
_O_DIRECT = getattr(os, "O_DIRECT", 0)
Chunks = Iterable[tuple[memoryview, int]]
"""A file's content as whole blocks of aligned memory, each with the number of bytes in use."""


def aligned_chunk(content: bytes) -> tuple[memoryview, int]:
    """Copies bytes into aligned memory, and returns them as a chunk of a file."""
    view = memoryview(mmap.mmap(-1, padded(len(content))))
    view[: len(content)] = content
    return view, len(content)


def write_share(
    checkpoint: Checkpoint,
    index: Any,
    contents: Sequence[Chunks],
    labels: Sequence[Label],
    is_cancelled: Callable[[], bool] = lambda: False,
    has_folder: bool = False,
) -> None:
    """Writes and fsyncs this rank's tensor files and `state.json`, and reports their checksums.

    `index` is the content of `state.json`. For each tensor file, `contents` has its bytes and
    `labels` says who reads it back. The rank's folder is removed after a failure, or once
    `is_cancelled` returns true. `has_folder` says that the caller has made that folder.
    """
    with _rank_folder(checkpoint, is_cancelled, has_folder) as folder:
        files = dict(zip(_paths(folder, labels), contents, strict=True))
        files[folder / INDEX] = _index_chunks(index)
        tasks = [
            functools.partial(write_file, path, until(is_cancelled, chunks))
            for path, chunks in files.items()
        ]
        results = run_in_threads(tasks, THREADS)
        for directory in (folder, checkpoint.directory):
            descriptor = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    for path, (size, crc32), label in zip(files, results, labels, strict=False):
        declare(checkpoint, path, size, checksum_text(crc32), label.readers)
    # A rank reads another's `state.json` only after a change of size or mesh.
    checkpoint.declare(folder / INDEX, *results[-1], private=True)


def link_share(
    checkpoint: Checkpoint,
    index: Any,
    sources: Sequence[Path],
    labels: Sequence[Label],
    is_cancelled: Callable[[], bool],
    has_folder: bool = False,
) -> None:
    """Does what `write_share` does, for tensor files that are complete in the memory tier.

    It hard-links `sources` into the checkpoint, and leaves their checksums to the sidecar.
    """
    with _rank_folder(checkpoint, is_cancelled, has_folder) as folder:
        paths = _paths(folder, labels)
        for source, path in zip(sources, paths, strict=True):
            os.link(source, path)
        sizes = [path.stat().st_size for path in paths]
        written = write_file(folder / INDEX, _index_chunks(index))
    for path, size, label in zip(paths, sizes, labels, strict=True):
        declare(checkpoint, path, size, None, label.readers)
    checkpoint.declare(folder / INDEX, *written, private=True)


@contextlib.contextmanager
def _rank_folder(
    checkpoint: Checkpoint, is_cancelled: Callable[[], bool], exists: bool
) -> Iterator[Path]:
    """Creates this rank's folder, and removes it again if the write fails or is cancelled."""
    folder = checkpoint.directory / rank_folder(checkpoint.rank)
    folder.mkdir(parents=True, exist_ok=exists)
    try:
        yield folder
        if is_cancelled():
            raise CancelledError
    except BaseException:
        # On a full disk, these remains would be what fails the next save.
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _paths(folder: Path, labels: Sequence[Label]) -> list[Path]:
    return [folder / tensor_file(label.kind, number) for number, label in enumerate(labels)]


def declare(
    checkpoint: Checkpoint, path: Path, size: int, checksum: str | None, readers: range | None
) -> None:
    """Declares a tensor file, with the ranks that read it back."""
    name = path.relative_to(checkpoint.directory).as_posix()
    if readers is not None and len(readers) == 1:
        file = File(name, size, checksum, reader=readers.start)
    elif readers is None or len(readers) == checkpoint.world_size:
        file = File(name, size, checksum)
    else:
        file = File(name, size, checksum, reader_range=(readers.start, readers.stop, readers.step))
    checkpoint.declared.append(file)


def until(is_cancelled: Callable[[], bool], chunks: Chunks) -> Chunks:
    """Yields a file's chunks, and raises `CancelledError` as soon as the write is cancelled."""
    for chunk in chunks:
        if is_cancelled():
            raise CancelledError
        yield chunk


def _index_chunks(index: Any) -> Iterator[tuple[memoryview, int]]:
    yield aligned_chunk(json.dumps(index, allow_nan=False, separators=(",", ":")).encode())


def write_file(path: Path, chunks: Chunks) -> tuple[int, int]:
    """Writes and syncs a new file, and returns its size and its CRC-32."""
    size = crc32 = 0
    try:
        with path.open("xb", buffering=0) as file:
            descriptor = file.fileno()
            direct = _set_direct(descriptor, True)
            for view, length in chunks:
                crc32 = zlib.crc32(view[:length], crc32)
                size += length
                rest = view if direct else view[:length]
                while rest:
                    try:
                        rest = rest[os.write(descriptor, rest) :]
                    except OSError as error:
                        # Some file systems accept the flag, then refuse these writes.
                        if not direct or error.errno != errno.EINVAL:
                            raise
                        direct = _set_direct(descriptor, False)
            if file.tell() != size:
                file.truncate(size)
            os.fsync(descriptor)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    return size, crc32


def _set_direct(descriptor: int, wanted: bool) -> bool:
    """Turns direct I/O on or off for an open file, and returns whether it is on now."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~_O_DIRECT
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | (_O_DIRECT if wanted else 0))
    except OSError:
        return False
    return wanted and bool(_O_DIRECT)
