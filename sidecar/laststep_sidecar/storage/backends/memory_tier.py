"""Verifies the copies of checkpoint files in shared memory, before the ranks load from them."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from zlib_ng import zlib_ng

from laststep_common.formats import shared_memory
from laststep_common.formats.files import checksum_text
from laststep_common.protocol.messages import File
from laststep_sidecar.storage.backends import nofollow, parallel
from laststep_sidecar.storage.backends.volume import read_through

log = logging.getLogger(__name__)


class MemoryTier:
    """Verifies the copies of their last save that a worker's ranks have left in shared memory.

    It implements `Tier`. `folder` holds the copies. `root` holds the checkpoints that they are
    copies of, and is the job's checkpoint path, or the staging directory if the job saves to a
    bucket.
    """

    def __init__(self, folder: Path, root: Path) -> None:
        self._folder, self._root = folder, root

    async def verify(self, name: str, uuid: str, files: Iterable[File]) -> set[str]:
        """Checks the copies of a checkpoint's `files` in shared memory against their checksums.

        Returns the names of the files that ranks can load from memory. Bad copies are discarded.
        """
        listed = {self._root / name / file.name: file for file in files}
        held: set[str] = set()
        with contextlib.ExitStack() as stack:
            try:
                place = stack.enter_context(nofollow.folder(self._folder.parent, self._folder.name))
            except OSError as error:
                if not isinstance(error, FileNotFoundError):
                    log.warning("no copy in memory is used: %s", error)
                return held
            for offer in stack.enter_context(shared_memory.offers(nofollow.path_of(place), uuid)):
                try:
                    await parallel.each(
                        asyncio.to_thread(self._check, offer, copy, listed.get(copy.original))
                        for copy in offer.copies
                    )
                    offer.mark_verified()
                except (OSError, ValueError, OverflowError) as error:
                    log.warning("the copy of %s in memory is not used: %s", name, error)
                    offer.discard()
                else:
                    held.update(listed[copy.original].name for copy in offer.copies)
        if held:
            log.info("%d of the %d files of %s are in memory", len(held), len(listed), name)
        return held

    def _check(
        self, offer: shared_memory.Offer, copy: shared_memory.Copy, expected: File | None
    ) -> None:
        """Raises `ValueError` unless one file's copy in shared memory can be loaded in its place.

        The copy must match the checksum in `expected`, and the file on disk must not have changed
        since it was written. `offer` describes the staging buffer that holds the copy.
        """
        if expected is None or expected.checksum is None:
            raise ValueError(f"there is no checksum for {copy.original}")
        # A good copy must not hide that the next worker to need this file would find it damaged.
        with nofollow.open_file(self._root, str(copy.original.relative_to(self._root))) as file:
            status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != copy.stamp:
            raise ValueError(f"{expected.name} has changed in storage")
        slot = f"{self._folder.name}/{offer.staging.name}"
        with nofollow.open_file(self._folder.parent, slot) as file:
            size, crc = read_through(file, copy.start, copy.length, zlib_ng.crc32(copy.head))
        found = (size, len(copy.head) + size, checksum_text(crc))
        if found != (copy.length, expected.size, expected.checksum):
            raise ValueError(f"it does not match the checksum of {expected.name}")
