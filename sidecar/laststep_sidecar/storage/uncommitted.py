"""Reads and deletes saves that have no commit record, by their done files.

A save may be committed and superseded at the same moment, by processes that share only the storage.
So each writes its own sign first, the manifest or the `superseded` file, and then looks for the
other's. At least one of them sees the other, and gives way.
"""

import contextlib
from dataclasses import dataclass

from pydantic import TypeAdapter

from laststep_common.formats import done_files
from laststep_common.protocol.messages import SaveResult
from laststep_sidecar.storage.repository import Repository


@dataclass(frozen=True)
class Done:
    """The content of one done file."""

    origin: str
    result: SaveResult


_DONE = TypeAdapter(Done)


async def done_names(repository: Repository, name: str) -> list[str]:
    """List a save's done folder."""
    with contextlib.suppress(FileNotFoundError):
        return list(await repository.files.sizes(done_files.folder(name)))
    return []


async def status(repository: Repository, name: str) -> done_files.Status:
    """Return how a save stands on all ranks, from one listing. A superseded one has failed."""
    names = await done_names(repository, name)
    return "failed" if done_files.SUPERSEDED in names else done_files.status_of(names)


async def read_done(repository: Repository, name: str, file: str) -> Done:
    """Read one of a save's done files. Raises `ValueError` if it is gone or garbled."""
    data = await repository.files.read(f"{done_files.folder(name)}/{file}")
    return _DONE.validate_json(data or b"")


async def supersede(repository: Repository, name: str) -> bool:
    """Delete a save that a newer one has replaced, unless it is pinned or may be committed."""
    if await repository.is_sealed(name) or await repository.is_pinned(name):
        return False
    await repository.files.write(f"{done_files.folder(name)}/{done_files.SUPERSEDED}", b"")
    if await repository.is_sealed(name):
        return False
    await repository.files.delete_folder(name)
    return True
