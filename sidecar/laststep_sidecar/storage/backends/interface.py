"""Defines what a storage back end must provide. All names are relative to the job's path."""

from collections.abc import Callable, Iterable
from typing import BinaryIO, Protocol

from laststep_common.protocol.messages import File, SaveResult

# `StorageBackend.read` returns at most this much of a file.
MAX_READ_BYTES = 16 << 20


class Unstorable(OSError):
    """Object storage cannot take the files that the script wrote, however often it is tried."""


class StorageBackend(Protocol):
    """Provides the file operations on one checkpoint path that `Repository` is built on.

    Every method may raise `OSError`. What a method has written is durable when it returns.
    """

    async def read(self, name: str) -> bytes | None:
        """Returns a file's first `MAX_READ_BYTES` bytes, or `None` if there is no such file."""

    async def write(self, name: str, data: bytes) -> None:
        """Creates or replaces a file atomically."""

    async def create(self, name: str, data: bytes) -> None:
        """Writes a file unless it exists. A crash may leave the file empty."""

    async def delete(self, name: str) -> None:
        """Deletes a file, if it exists."""

    async def delete_folder(self, folder: str) -> None:
        """Deletes a folder with all that is in it, if it exists."""

    async def folders(self) -> list[str]:
        """Returns the names of the folders directly under the job's path."""

    async def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of every file in and below a folder, by its name within that folder."""

    async def measure(self, name: str) -> File | None:
        """Reads a whole file and returns its size and checksum, or `None` if it does not exist."""


class ObjectStorage(StorageBackend, Protocol):
    """A storage back end that ranks cannot open as files, so the sidecar transfers their data."""

    async def upload(self, source: BinaryIO, name: str) -> None:
        """Writes an open local file to an object, and retries transient errors."""

    async def download(self, name: str, destination: BinaryIO) -> bool:
        """Fills an empty local file with an object. Returns `False` if there is no such object."""

    async def probe(self, write: bool) -> None:
        """Makes a tiny read or write, and raises `OSError` unless it succeeds within seconds."""


class Staging(Protocol):
    """Moves whole checkpoints between a worker's staging directory and `ObjectStorage`.

    `storage/staging.py` implements it for every such back end, and the simulator has a model of it.
    """

    async def upload(self, name: str, declared: Iterable[File]) -> tuple[File, ...]:
        """Uploads this worker's files of a save, and returns them with their checksums.

        `name` is the save's folder, and `declared` lists the files whose checksums the ranks have
        computed already. Raises `FileNotFoundError` if, and only if, the save has been deleted from
        the staging directory.
        """

    def cancel_upload(self) -> None:
        """Makes the `upload` that is under way, if there is one, raise `OSError`."""

    async def probe(self, write: bool) -> None:
        """Raises `OSError`, within seconds, if the bucket refuses a tiny request or is silent."""

    async def finished(self, ranks: range) -> dict[str, list[SaveResult]]:
        """Finds the saves in the staging directory that all of `ranks` have finished writing.

        Returns the ranks' results from each save's done files, by the name of the save's folder.
        """

    async def checkpoints(self) -> set[str]:
        """Returns the names of the saves that have data or done files in the staging directory."""

    async def fetch(self, name: str, files: Iterable[File]) -> None:
        """Downloads files of the checkpoint `name` into the staging directory, and verifies them.

        A file of which the directory already has a good copy is not downloaded.
        """

    async def clear(self, unwanted: Callable[[str], bool]) -> None:
        """Deletes the staged copy of each checkpoint for whose name `unwanted` returns true."""


class Tier(Protocol):
    """Gives access to the copies of checkpoint files that earlier ranks left in shared memory."""

    async def verify(self, name: str, uuid: str, files: Iterable[File]) -> set[str]:
        """Checks the copies of a checkpoint's `files` in shared memory against their checksums.

        Returns the names of the files that ranks can load from memory. Bad copies are discarded.
        """
