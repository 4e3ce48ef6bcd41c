"""Reads and deletes saves that have no commit record, by their done files.

A save may be committed and superseded at the same moment, by processes that share only the storage.
So each first writes its own file, the manifest or `superseded`, and then looks for the other's. At
least one of them sees the other's file, and gives way.
"""

import contextlib
from dataclasses import dataclass

from pydantic import TypeAdapter

from laststep_common.formats import done_files
from laststep_common.protocol.messages import SaveResult
from laststep_sidecar.storage.repository import Repository


@dataclass(frozen=True)
class Done:
    """The content of a done file, in which some ranks record that they have finished a save."""

    origin: str
    """The attempt that made the save and the checkpoint that it resumed, as an `Origin` in JSON."""
    result: SaveResult


_DONE = TypeAdapter(Done)


async def done_names(repository: Repository, name: str) -> list[str]:
    """Returns the names of the files in a save's done folder."""
    with contextlib.suppress(FileNotFoundError):
        return list(await repository.files.sizes(done_files.folder(name)))
    return []


async def status(repository: Repository, name: str) -> done_files.Status:
    """Returns a save's status by its done files. One given up for a newer save is `failed`."""
    names = await done_names(repository, name)
    return "failed" if done_files.SUPERSEDED in names else done_files.status_of(names)


async def read_done(repository: Repository, name: str, file: str) -> Done:
    """Reads one of a save's done files. Raises `ValueError` if it is gone or garbled."""
    data = await repository.files.read(f"{done_files.folder(name)}/{file}")
    return _DONE.validate_json(data or b"")


async def supersede(repository: Repository, name: str) -> bool:
    """Deletes a save that a newer one has replaced, and returns whether it did.

    A save that is pinned, or that a coordinator has begun to commit, stays.
    """
    if await repository.is_sealed(name) or await repository.is_pinned(name):
        return False
    await repository.files.write(f"{done_files.folder(name)}/{done_files.SUPERSEDED}", b"")
    if await repository.is_sealed(name):
        return False
    await repository.files.delete_folder(name)
    return True
