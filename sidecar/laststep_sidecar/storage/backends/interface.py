"""The few file operations that checkpoints need. Names are relative to the job's path."""

from collections.abc import Callable, Iterable
from typing import Protocol

from laststep_common.protocol.messages import File, SaveResult

MAX_READ_BYTES = 16 << 20


class Unstorable(OSError):
    """Object storage cannot take the files that the script wrote, however often it is tried."""


class StorageBackend(Protocol):
    """Every method may raise `OSError`. What a method has written is durable when it returns."""

    async def read(self, name: str) -> bytes | None:
        """`None` if there is no such file. Of a longer one, `MAX_READ_BYTES`."""

    async def write(self, name: str, data: bytes) -> None:
        """Replace the file in one step."""

    async def create(self, name: str, data: bytes) -> None:
        """Write the file unless it exists. A crash may leave it empty."""

    async def delete(self, name: str) -> None:
        """A file that is gone already is no error."""

    async def delete_folder(self, folder: str) -> None:
        """With all that is in it."""

    async def folders(self) -> list[str]:
        """Those at the top."""

    async def sizes(self, folder: str) -> dict[str, int]:
        """Every file in and below a folder, by its name relative to that folder."""

    async def measure(self, name: str) -> File | None:
        """Read a whole file for its size and checksum. `None` if there is no such file."""


class Staging(Protocol):
    """The local side of storage that ranks cannot reach as files."""

    async def upload(self, name: str, declared: Iterable[File]) -> tuple[File, ...]:
        """All that this worker's ranks wrote for a checkpoint. Returns it with checksums.

        Raises `FileNotFoundError` if, and only if, the save has been deleted from the stage.
        """

    def cancel_upload(self) -> None:
        """Make the `upload` that is under way, if there is one, raise `OSError`."""

    async def probe(self, write: bool) -> None:
        """Raise `OSError`, within seconds, if the storage refuses a tiny request or is silent."""

    async def finished(self, ranks: range) -> dict[str, list[SaveResult]]:
        """Return the ranks' results, by folder, of the staged saves that all of them finished."""

    async def checkpoints(self) -> set[str]:
        """Returns the names of all checkpoints that have a folder or a done folder here."""

    async def fetch(self, name: str, files: Iterable[File]) -> None:
        """Bring these files here, verified."""

    async def clear(self, unwanted: Callable[[str], bool]) -> None:
        """Delete the local copies of some checkpoints."""


class Tier(Protocol):
    """The copies that earlier ranks of this worker have left in memory."""

    async def verify(self, name: str, uuid: str, files: Iterable[File]) -> set[str]:
        """The names of those files that the ranks will load from memory. Drops a bad copy."""
