"""Implements the file operations on a folder of the pod's own, such as its staging directory."""

import contextlib
import os
import re
import secrets
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, cast

from laststep_sidecar.storage.backends import nofollow, parallel
from laststep_sidecar.storage.backends.interface import DELETED_PREFIX, Unstorable
from laststep_sidecar.storage.backends.volume import Volume

_NOT_IN_KEYS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class DiskFolder(Volume):
    """Implements `PodFolder` for the staging directory. A pod without one has an empty folder."""

    def __init__(self, root: Path) -> None:
        # A volume that hangs can take up all of asyncio's threads, and must not hold this up.
        super().__init__(root, parallel.in_thread)
        self.path = str(root)

    async def folders(self) -> list[str]:
        """Returns the names of the folders and links directly under the root."""
        return await super().folders() if self._root.exists() else []

    async def delete_folder(self, folder: str) -> None:
        """Deletes a folder at the top, so that no crash can leave a part of it under its name."""
        with contextlib.suppress(FileNotFoundError):
            await super().delete_folder(self._rename_for_deletion(folder))

    def _rename_for_deletion(self, folder: str) -> str:
        """Gives a folder a name that a restarted sidecar deletes, and returns that name."""
        deleted = f"{DELETED_PREFIX}{secrets.token_hex(8)}"
        (self._root / folder).rename(self._root / deleted)
        return deleted

    def open(self, name: str) -> BinaryIO:
        """Opens a regular file for reading."""
        return cast(BinaryIO, nofollow.open_file(self._root, name))

    async def require_room(self, size: int) -> None:
        """Does nothing, since a full disk shows when a file is written."""

    async def create_file(self, name: str, size: int) -> BinaryIO:
        """Opens a new file for `size` bytes, in place of any file of that name."""
        parent, _, last = name.rpartition("/")
        with nofollow.folder(self._root, parent, make=True) as place:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(last, dir_fd=place)
            return nofollow.create_file(place, last)

    async def reserve(self, sizes: Sequence[int]) -> None:
        """Does nothing, since a file on the disk needs no allocation."""

    async def recycle_folder(self, folder: str) -> None:
        """Deletes a folder and keeps nothing, since a file on the disk needs no allocation."""
        await self.delete_folder(folder)

    async def link(self, source: str, name: str) -> None:
        """Gives the file `source` a second name, in place of any file of that name."""
        (old_parent, _, old), (new_parent, _, new) = source.rpartition("/"), name.rpartition("/")
        with (
            nofollow.folder(self._root, old_parent) as old_place,
            nofollow.folder(self._root, new_parent, make=True) as new_place,
        ):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(new, dir_fd=new_place)
            os.link(old, new, src_dir_fd=old_place, dst_dir_fd=new_place, follow_symlinks=False)

    async def point(self, folder: str, target: str) -> None:
        """Makes a symbolic link at the top, for the ranks, that leads to the path `target`."""
        (self._root / folder).symlink_to(target)

    async def require_storable(self, folder: str) -> None:
        """Raises `Unstorable` if a folder holds a link, or a name that no object can have."""
        await self._run(_require_storable, self._root, folder)


def _require_storable(root: Path, folder: str) -> None:
    for name, status in nofollow.walk(root, folder):
        if _NOT_IN_KEYS.search(name):
            raise Unstorable(f"the file name {name!a} is not UTF-8, or has a control character")
        # A link would be left out, and only a resume on another node would show that.
        if stat.S_ISLNK(status.st_mode):
            raise Unstorable(f"{name} is a symbolic link, which cannot be uploaded")
