"""Implements the file operations on a pod's memory tier."""

import contextlib
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from laststep_common import memory_allocator
from laststep_common.formats.frozen_files import is_frozen
from laststep_sidecar.storage.backends import nofollow, parallel
from laststep_sidecar.storage.backends.interface import DELETED_PREFIX
from laststep_sidecar.storage.backends.pod_folder import DiskFolder

SPARES = DELETED_PREFIX + "spares"
"""The folder of the spare files. Its name makes a restarted sidecar delete it."""
SMALLEST_SPARE = 1 << 20


class MemoryFolder(DiskFolder):
    """Implements `PodFolder` for the memory tier.

    The kernel charges a page to the container that allocates it, and the sidecar's limit is small.
    So the launcher allocates every file, within the budget of the trainer's container. That takes
    about as long as the transfer which fills the file, so one shard's files are kept as spares.
    """

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._spares: dict[str, int] = {}
        """The size of each spare file, by its name."""

    async def require_room(self, size: int) -> None:
        """Raises `OSError` unless `size` bytes fit into the spare files and the tier's budget."""
        lacking = max(size - sum(self._spares.values()), 0)
        await self._run(memory_allocator.require_room, self._root, lacking)

    async def create_file(self, name: str, size: int) -> BinaryIO:
        """Opens a file with its `size` bytes allocated. Raises `OSError` without room."""
        with contextlib.ExitStack() as stack:
            spare = self._take_spare(name, size)
            file = stack.enter_context(spare or await super().create_file(name, size))
            if os.fstat(file.fileno()).st_size >= size:
                file.truncate(size)
            else:
                await self._allocate(file, size)
            stack.pop_all()
        return file

    async def _allocate(self, file: BinaryIO, size: int) -> None:
        await parallel.with_descriptor(
            file, lambda own, _: memory_allocator.allocate(self._root, own, size)
        )

    def _take_spare(self, name: str, size: int) -> BinaryIO | None:
        """Gives the spare file that is closest in size the name `name`, and opens it."""
        if size < SMALLEST_SPARE or not self._spares:
            return None
        spare = min(self._spares, key=lambda each: abs(self._spares[each] - size))
        del self._spares[spare]
        with contextlib.suppress(OSError):  # the trainer can write here too
            self._move(spare, name)
            with nofollow.open_file(self._root, name) as found:
                if os.fstat(found.fileno()).st_nlink == 1:
                    return nofollow.path_of(found.fileno()).open("r+b")
        return None

    async def reserve(self, sizes: Sequence[int]) -> None:
        """Adds spare files until there is one for each of `sizes`, or deletes all if none is given.

        It adds none unless two more saves of that size would still fit.
        """
        wanted = [size for size in sizes if size >= SMALLEST_SPARE]
        if not wanted:
            await self._delete_spares(list(self._spares))
        elif lacking := wanted[len(self._spares) :]:
            name = ""
            try:
                await self._require_ample_room(sum(lacking), sum(wanted))
                for size in lacking:
                    with await super().create_file(name := _spare_name(), size) as file:
                        await self._allocate(file, size)
                    self._spares[name], name = size, ""
            except OSError:
                await self._delete_spares([name] if name else [])

    async def recycle_folder(self, folder: str) -> None:
        """Deletes a folder, and makes its large files the spare files unless memory is scarce."""
        # Renamed first, or a shard that has lost files could pass for a whole copy after a crash.
        with contextlib.suppress(FileNotFoundError):
            deleted = self._rename_for_deletion(folder)
            await self._keep_as_spares(deleted)
            await self.delete_folder(deleted)

    async def _keep_as_spares(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            found = (await self.sizes(folder)).items()
            # The next shard has a link to a file of frozen weights, and needs no spare for it.
            sizes = {name: n for name, n in found if n >= SMALLEST_SPARE and not is_frozen(name)}
            if sizes:
                await self._require_ample_room(0, sum(sizes.values()))
                older = list(self._spares)
                for name, size in sizes.items():
                    self._move(f"{folder}/{name}", spare := _spare_name())
                    self._spares[spare] = size
                await self._delete_spares(older)

    async def _require_ample_room(self, size: int, shard_size: int) -> None:
        """Raises `OSError` unless `size` more bytes leave room for the pod's own next saves."""
        await self._run(memory_allocator.require_room, self._root, size + 2 * shard_size)

    async def _delete_spares(self, names: Sequence[str]) -> None:
        for name in names:
            self._spares.pop(name, None)
        for name in names:
            await self.delete(name)

    def _move(self, source: str, name: str) -> None:
        (old_parent, _, old), (new_parent, _, new) = source.rpartition("/"), name.rpartition("/")
        with (
            nofollow.folder(self._root, old_parent) as old_place,
            nofollow.folder(self._root, new_parent, make=True) as new_place,
        ):
            os.replace(old, new, src_dir_fd=old_place, dst_dir_fd=new_place)


def _spare_name() -> str:
    return f"{SPARES}/{secrets.token_hex(8)}"
