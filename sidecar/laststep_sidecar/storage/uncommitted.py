"""Reads the done files of uncommitted saves, and deletes such saves when newer ones replace them.

One process may commit a save just as another deletes it, and the two share only the storage. So
each first writes its own file, the manifest or one named `superseded`, and then looks for the
other's. At least one of them sees the other's file, and gives way.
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
    """Returns the names of a save's done files, which show which ranks have finished it."""
    with contextlib.suppress(FileNotFoundError):
        return list(await repository.files.sizes(done_files.folder(name)))
    return []


async def status(repository: Repository, name: str) -> done_files.Status:
    """Returns whether a save is still being written, has failed or is complete, by its done files.

    A save that is marked as replaced by a newer one counts as `failed`.
    """
    names = await done_names(repository, name)
    return "failed" if done_files.SUPERSEDED in names else done_files.status_of(names)


async def read_done(repository: Repository, name: str, file: str) -> Done:
    """Reads one of a save's done files. Raises `ValueError` if it is gone or garbled."""
    data = await repository.files.read(f"{done_files.folder(name)}/{file}")
    return _DONE.validate_json(data or b"")


async def supersede(repository: Repository, name: str) -> bool:
    """Deletes an uncommitted save that a newer one has replaced, and returns whether it did.

    A save is not deleted if it is pinned, or if a coordinator has begun to commit it.
    """
    if await repository.is_sealed(name) or await repository.is_pinned(name):
        return False
    await repository.files.write(f"{done_files.folder(name)}/{done_files.SUPERSEDED}", b"")
    if await repository.is_sealed(name):
        return False
    await repository.files.delete_folder(name)
    return True
