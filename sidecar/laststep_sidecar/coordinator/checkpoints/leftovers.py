"""Deletes the folders of saves that failed, were not wanted, or were left by earlier attempts."""

from collections.abc import Iterable

from laststep_common.formats import done_files
from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol.messages import Save
from laststep_sidecar.context import Context
from laststep_sidecar.observable import Observable, OnChange
from laststep_sidecar.storage import manifest as layout
from laststep_sidecar.storage import origin
from laststep_sidecar.storage.repository import Repository, with_done_files
from laststep_store.schema.records import CheckpointState

# How many of the last settled saves are looked for in the storage.
REMEMBERED_SAVES = 1000


async def discard(context: Context, token: str, repository: Repository, name: str) -> bool:
    """Deletes a save's folder and its done files from the storage, unless the save is committed.

    Returns `False`, and leaves the save's folder, if the attempt with this `token` has ended.
    """
    if name in context.records.commits:  # an earlier attempt gave it up, and this one adopted it
        return True
    await repository.files.delete_folder(done_files.folder(name))
    # An attempt that starts after this check finds no done files, and so adopts nothing.
    if not await context.records.transaction(token).commit(context.store):
        return False
    await repository.remove(name)
    return True


class Leftovers(Observable):
    """The folders in the storage that the garbage collector is to delete."""

    def __init__(self, on_change: OnChange) -> None:
        super().__init__(on_change)
        self._folders: tuple[str, ...] = ()

    def add(self, *folders: str) -> None:
        """Schedules folders for deletion. Each holds an unwanted save, or a save's done files."""
        self._folders = tuple(dict.fromkeys((*self._folders, *folders)))

    def reset(self, folders: Iterable[str]) -> None:
        """Replaces the whole list of folders to delete, at the start of an attempt.

        The old list must not be used, because the new attempt may have committed saves that were on
        it.
        """
        self._folders = tuple(dict.fromkeys(folders))

    async def sweep(self, context: Context, token: str, repository: Repository) -> OSError | None:
        """Deletes the folders that are scheduled for deletion, and returns the last error, if any.

        A folder that cannot be deleted stays scheduled. So does that of the protected save, which
        the next attempt may inherit and upload after all.
        """
        failure, state = None, context.records.checkpoint_state
        spared = state.protected.name if state and state.protected else None
        while not failure and (due := [name for name in self._folders if name != spared]):
            for name in due:
                try:
                    if name.startswith(done_files.PREFIX):
                        await repository.files.delete_folder(name)
                    elif not await discard(context, token, repository, name):
                        return None
                except OSError as error:
                    failure = error
                else:
                    self._folders = tuple(other for other in self._folders if other != name)
        return failure


async def find_forgotten(
    context: Context, state: CheckpointState, repository: Repository
) -> list[str]:
    """Searches the storage for the folders of failed or discarded saves of this attempt's lineage.

    The list in `Leftovers` can miss these, because a restarted sidecar has lost it, a rank may
    write on after its save was deleted, and an attempt that follows a handover does not list the
    storage. A folder's name does not show its attempt, so it is compared with the names that the
    recent saves of this attempt, and of those that lead to it, would have at that step.
    """
    ancestors = origin.parse(state.origin).ancestors if state.origin else ()
    counts = {each.token: each.last_sequence - each.first_sequence + 1 for each in ancestors}
    settled = [
        (token, ordinal)
        for token, count in (counts | {state.token: state.settled}).items()
        for ordinal in range(max(count - REMEMBERED_SAVES, 0), count)
    ]
    if not settled:
        return []
    folders = await repository.files.folders()
    names = with_done_files(folders).union(filter(layout.FOLDER_NAME.fullmatch, folders))
    found = []
    for name in sorted(names - context.records.commits.keys()):
        step = layout.step_of(name)
        if any(name == checkpoint_name(t, Save(n, step, "manual")) for t, n in settled) and not (
            await repository.is_marked(name) or await repository.is_pinned(name)
        ):
            found.append(name)
    return found
