"""Models a pod's memory tier and staging directory, and the `PodFolder` on each."""

import errno
import io

from laststep_common.formats.shared_memory import NO_ROOM
from laststep_sidecar.storage import shards
from laststep_sidecar.storage.manifest import FOLDER_NAME
from tests.simulation.kernel import sleep
from tests.simulation.scenario import FILE_BYTES
from tests.simulation.volume import Files, Volume, split

LOCAL_SECONDS = 0.004


def save_of(folder):
    """Returns the name of the save whose files a folder in a pod holds, or None."""
    if folder.startswith(shards.FOLDER_PREFIX):
        return folder.removeprefix(shards.FOLDER_PREFIX).rpartition(".")[0]
    return folder if FOLDER_NAME.fullmatch(folder) else None


class Memory(Volume):
    """Holds the files of a pod's memory tier, and its budget in bytes."""

    def __init__(self, kernel, budget):
        super().__init__(kernel)
        self.budget = budget
        self.last_failed = {}
        """The ordinal of the last save that failed here, by the token of its attempt."""

    @property
    def held(self):
        """The size of the saves' files. A file counts once, however many folders link to it."""
        files = {
            (save, file)
            for folder, files in self.folders.items()
            if (save := save_of(folder))
            for file in files
            if file != shards.RECORD
        }
        return len(files) * FILE_BYTES

    def has_room(self, size):
        return size <= 0 or self.held + size <= self.budget


class NewFile(io.BytesIO):
    """A file that `create_file` has opened. What is written after its deletion is lost."""

    def __init__(self, files, name, size):
        super().__init__()
        self._files, self._name = files, name
        self._blank = files[name] = bytes(size)

    def write(self, data):
        if self._files.get(self._name) is self._blank:
            self._files[self._name] = data
        return len(data)


class DiskFiles(Files):
    """Implements `PodFolder` for the staging directory, which never fails."""

    path = "/staging"

    async def travel(self, writes=False):
        await sleep(self._process.latency(LOCAL_SECONDS))

    def _publish(self, event, folder, *what):
        if event == "writing" and what[0] == shards.RECORD:
            self._world.publish("holding", self._process.pod, folder)

    async def delete_folder(self, folder):
        await self.travel()
        if save_of(folder) and folder in self._folders:
            self._world.publish("dropping", self._process.pod, self._volume, folder)
        self._folders.pop(folder, None)

    def open(self, name):
        folder, file = split(name)
        if file not in self._folder(folder):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", name)
        return io.BytesIO(self._folders[folder][file])

    async def require_room(self, size):
        """Does nothing, since the disk never fills."""

    async def create_file(self, name, size):
        await self.require_room(size)
        folder, file = split(name)
        return NewFile(self._folders.setdefault(folder, {}), file, size)

    async def reserve(self, sizes):
        """Does nothing, since a simulated allocation takes no time."""

    async def recycle_folder(self, folder):
        await self.delete_folder(folder)

    async def link(self, source, name):
        data, (folder, file) = self.open(source).getvalue(), split(name)
        self._folders.setdefault(folder, {})[file] = data

    async def point(self, folder, target):
        """Does nothing, since the simulated ranks go by the resume note."""

    async def require_storable(self, folder):
        await self.sizes(folder)


class MemoryFiles(DiskFiles):
    """Implements `PodFolder` for the memory tier, in which only a live launcher can allocate."""

    path = "/memory"

    async def require_room(self, size):
        await self.travel()
        if not self._process.pod.running:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "no launcher listens")
        if not self._volume.has_room(size):
            raise OSError(errno.ENOSPC, NO_ROOM)
