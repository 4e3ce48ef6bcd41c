"""Uploads and downloads checkpoints between a bucket and a worker's local staging directory."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from laststep_common.formats import done_files
from laststep_common.protocol.messages import File, SaveResult
from laststep_sidecar.storage import uncommitted
from laststep_sidecar.storage.backends import nofollow, parallel
from laststep_sidecar.storage.backends.interface import ObjectStorage, Unstorable
from laststep_sidecar.storage.backends.volume import Volume
from laststep_sidecar.storage.manifest import FOLDER_NAME, RESERVED
from laststep_sidecar.storage.repository import Damage, Repository

# A worker's report lists them all, and has to fit in one of the store's values.
MAX_FILES = 4096
MAX_NAMES_BYTES = 256 << 10
_NOT_IN_KEYS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_DELETED = RESERVED + "deleted."


class BucketStaging:
    """Implements `Staging` with a local folder, for any `ObjectStorage` back end."""

    def __init__(self, bucket: ObjectStorage, directory: Path) -> None:
        self._bucket, self._root = bucket, directory
        self._local = Repository(Volume(directory))
        self._uploading: asyncio.Timeout | None = None
        """The scope of the running upload, which is cancelled by making it time out."""

    async def probe(self, write: bool) -> None:
        """Raises `OSError`, within seconds, if the bucket refuses a tiny request or is silent."""
        await self._bucket.probe(write)

    async def upload(self, name: str, declared: Iterable[File]) -> tuple[File, ...]:
        """Uploads the files that this worker's ranks wrote for a save, and lists them."""
        try:
            async with asyncio.timeout(None) as self._uploading:
                files = await self._upload_all(name, declared)
        except FileNotFoundError as error:  # of one file, unless the folder is gone too
            await self._require_staged(name)
            raise OSError(str(error)) from None
        except (OSError, Damage):
            await self._require_staged(name)
            raise
        finally:
            self._uploading = None
        await self._require_staged(name)
        return files

    def cancel_upload(self) -> None:
        """Makes the `upload` that is under way, if there is one, raise `OSError`."""
        if self._uploading and self._uploading.when() is None:
            self._uploading.reschedule(0)

    async def _require_staged(self, name: str) -> None:
        """Raises `FileNotFoundError` if the ranks have deleted a staged save, or have begun to.

        They delete old saves while their sidecar is down.
        """
        is_there = name in await self._local.files.folders()
        if not is_there or done_files.SUPERSEDED in await uncommitted.done_names(self._local, name):
            raise FileNotFoundError(f"{name} is no longer in the staging directory")

    async def finished(self, ranks: range) -> dict[str, list[SaveResult]]:
        """Finds the saves in the staging directory that all of `ranks` have finished writing.

        Returns the ranks' results from each save's done files, by the name of the save's folder.
        """
        found = {}
        for name in filter(FOLDER_NAME.fullmatch, await self._folders()):
            with contextlib.suppress(OSError, ValueError):  # the trainer has written these
                files = await uncommitted.done_names(self._local, name)
                if done_files.status_of(files, ranks) in done_files.WHOLE:
                    found[name] = [
                        (await uncommitted.read_done(self._local, name, file)).result
                        for file in done_files.finished(files)
                    ]
        return found

    async def checkpoints(self) -> set[str]:
        """Returns the names of the saves that have data or done files in the staging directory."""
        names = (folder.removeprefix(done_files.PREFIX) for folder in await self._folders())
        return set(filter(FOLDER_NAME.fullmatch, names))

    async def _folders(self) -> list[str]:
        return await self._local.files.folders() if self._root.exists() else []

    async def _upload_all(self, name: str, declared: Iterable[File]) -> tuple[File, ...]:
        await asyncio.to_thread(_require_storable, self._root, name)
        sizes = await self._local.contents(name)
        _require_few(list(sizes))
        files = {file: File(file, size) for file, size in sizes.items()}
        for file in declared:
            if file.name not in sizes:
                raise Unstorable(f"{file.name} was declared, but is not there")
            if (size := sizes[file.name]) != file.size:
                raise Unstorable(f"{file.name} has {size} bytes, but {file.size} were declared")
            files[file.name] = file
        uploads = (self._upload(name, file) for file in files.values())
        return tuple(await parallel.each(uploads, parallel.REQUESTS_AT_ONCE))

    async def _upload(self, name: str, file: File) -> File:
        path = f"{name}/{file.name}"
        with nofollow.open_file(self._root, path) as source:
            await self._bucket.upload(source, path)
        return file if file.checksum else await self._local.check(name, file)

    async def fetch(self, name: str, files: Iterable[File]) -> None:
        """Downloads files of the checkpoint `name` into the staging directory, and verifies them.

        A file of which the directory already has a good copy is not downloaded.
        """
        self._root.mkdir(parents=True, exist_ok=True)
        await parallel.each((self._fetch(name, file) for file in files), parallel.REQUESTS_AT_ONCE)
        with nofollow.folder(self._root, name, make=True):
            pass  # the ranks expect the folder even if they need no file

    async def _fetch(self, name: str, file: File) -> None:
        # A worker that outlived the last attempt still has what it wrote itself.
        with contextlib.suppress(Damage, nofollow.LinkError):
            await self._local.check(name, file)
            return
        path = f"{name}/{file.name}"
        parent, _, last = path.rpartition("/")
        with nofollow.folder(self._root, parent, make=True) as place:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(last, dir_fd=place)
            with nofollow.create_file(place, last) as destination:
                if not await self._bucket.download(path, destination):
                    os.unlink(last, dir_fd=place)
        await self._local.check(name, file)

    async def clear(self, unwanted: Callable[[str], bool]) -> None:
        """Deletes the staged copy of each checkpoint for whose name `unwanted` returns true."""
        for folder in await self._folders():
            name = folder.removeprefix(done_files.PREFIX)
            if folder.startswith(_DELETED):
                await self._local.files.delete_folder(folder)
            elif FOLDER_NAME.fullmatch(name) and unwanted(name):
                # A sidecar that restarts meanwhile must not upload what is left of a save.
                deleted = self._root / f"{_DELETED}{secrets.token_hex(8)}"
                with contextlib.suppress(FileNotFoundError):
                    (self._root / folder).rename(deleted)
                await self._local.files.delete_folder(deleted.name)


def _require_few(names: list[str]) -> None:
    """Raises `Unstorable` if the list of these files would not fit into a worker's report."""
    if len(names) > MAX_FILES:
        raise Unstorable(
            f"a worker can upload {MAX_FILES} files for a save, not {len(names)}; write fewer and "
            "larger ones"
        )
    if (size := len(json.dumps(names))) > MAX_NAMES_BYTES:
        raise Unstorable(
            f"a worker's file names may take {MAX_NAMES_BYTES} bytes in all, not {size}; write "
            "fewer files, or give them shorter names"
        )


def _require_storable(root: Path, folder: str) -> None:
    """Raises `Unstorable` if a folder holds a link, or a name that no object can have."""
    for name, status in nofollow.walk(root, folder):
        if _NOT_IN_KEYS.search(name):
            raise Unstorable(f"the file name {name!a} is not UTF-8, or has a control character")
        # A link would be left out, and only a resume on another node would show that.
        if stat.S_ISLNK(status.st_mode):
            raise Unstorable(f"{name} is a symbolic link, which object storage cannot hold")
