"""Models the job's storage, and a `StorageBackend` on it that fails as a real volume does."""

import errno
import zlib

from laststep_common.formats import done_files
from laststep_common.formats.files import checksum_text
from laststep_common.protocol.messages import File
from tests.simulation.kernel import sleep

OPERATION_SECONDS = 0.01
SLOW_OPERATION_SECONDS = 1.0
SLOW_SAVE_SECONDS = 15.0
THROTTLED_SAVE_SECONDS = 300.0
"""How long a save takes on throttled storage, which is ten times the longest notice."""
# A long write looks this often whether it is still wanted.
PIECE_SECONDS = 0.5


class Volume:
    """Holds the files and faults of the shared volume, the bucket, or a pod's own disk."""

    def __init__(self, kernel):
        self._kernel = kernel
        self.folders = {"": {}}
        """The files in each folder at the top, by their names within it."""
        self.failing_until = self.refusing_until = self.slow_until = self.away_until = 0.0
        self.condition = "quick"
        """How the storage works apart from faults: `quick`, `throttled` or `off`."""

    @property
    def refuses_writes(self):
        return self._kernel.now < self.refusing_until or self.condition == "off"

    @property
    def is_away(self):
        return self._kernel.now < self.away_until or self.condition == "off"

    async def carry(self, seconds, is_cancelled):
        """Waits while a file is written that usually takes `seconds`. Returns whether it was."""
        left = seconds + self.slowness(SLOW_SAVE_SECONDS)
        throttled_until = self._kernel.now + THROTTLED_SAVE_SECONDS
        while not is_cancelled():
            if self.condition == "throttled" and self._kernel.now < throttled_until:
                await sleep(PIECE_SECONDS)
            elif left > 0:
                await sleep(min(left, PIECE_SECONDS))
                left -= PIECE_SECONDS
            else:
                return True
        return False

    def slowness(self, most_seconds):
        """Returns how much longer than usual an operation takes. It speeds up with the storage."""
        left = self.slow_until - self._kernel.now
        return min(left, self._kernel.random.random() * most_seconds) if left > 0 else 0.0


def publish_file_event(world, event, process, token, folder, *what):
    """Reports a write or a deletion to the checkers. Done files have events of their own."""
    suffix = "_done_file" if folder.startswith(done_files.PREFIX) else ""
    world.publish(event + suffix, process, token, folder.removeprefix(done_files.PREFIX), *what)


def split(name):
    """Returns the folder at the top that a path is in, and the rest of the path."""
    folder, _, rest = name.partition("/")
    return (folder, rest) if rest else ("", name)


class Files:
    """Implements `StorageBackend` for one sidecar, with delays and injected errors."""

    def __init__(self, world, process, volume):
        self._world, self._process = world, process
        self._volume, self._folders = volume, volume.folders

    async def travel(self, writes=False):
        """Waits for one operation's latency, and raises any error that a fault has injected."""
        world, volume = self._world, self._volume
        usual = self._process.latency(OPERATION_SECONDS)
        await sleep(usual + volume.slowness(SLOW_OPERATION_SECONDS))
        is_failing = world.kernel.now < volume.failing_until and world.random.random() < 0.4
        if is_failing or volume.condition == "off":
            raise OSError(errno.EIO, "Input/output error")
        if writes and volume.refuses_writes:
            raise OSError(errno.EROFS, "Read-only file system")

    def _publish(self, event, folder, *what):
        publish_file_event(
            self._world, event, self._process, self._world.kernel.task.token, folder, *what
        )

    def _folder(self, folder):
        if folder not in self._folders:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", folder)
        return self._folders[folder]

    def _folder_to_write(self, folder):
        return self._folder(folder)

    async def read(self, name):
        await self.travel()
        folder, file = split(name)
        return self._folders.get(folder, {}).get(file)

    async def write(self, name, data):
        await self.travel(writes=True)
        folder, file = split(name)
        files = self._folder_to_write(folder)
        self._publish("writing", folder, file, data)
        files[file] = data
        await sleep(self._process.latency(OPERATION_SECONDS))

    async def create(self, name, data):
        await self.travel()
        folder, file = split(name)
        if file not in self._folder_to_write(folder):
            await self.travel(writes=True)
            files = self._folder_to_write(folder)
            if file in files:
                return
            files[file] = b""
            await self.travel()
            self._publish("writing", folder, file, data)
            files[file] = data

    async def delete(self, name):
        await self.travel(writes=True)
        self._unlink(*split(name))

    def _unlink(self, folder, file):
        if file in self._folders.get(folder, ()):
            self._publish("deleting", folder, file)
            del self._folders[folder][file]

    async def delete_folder(self, folder):
        files = list(self._folders.get(folder, ()))
        self._world.random.shuffle(files)
        for file in files:
            await self.travel(writes=True)
            self._unlink(folder, file)
        await self.travel(writes=True)
        for file in list(self._folders.get(folder, ())):
            self._unlink(folder, file)
        self._folders.pop(folder, None)

    async def folders(self):
        await self.travel()
        return [folder for folder in self._folders if folder]

    async def sizes(self, folder):
        await self.travel()
        return {file: len(data) for file, data in self._folder(folder).items()}

    async def measure(self, name):
        data = await self.read(name)
        return None if data is None else measured(name, data)

    async def make_folder(self, folder):
        await self.travel(writes=folder not in self._folders)
        self._folders.setdefault(folder, {})

    async def upload(self, source, name, is_cancelled):
        world, script, (folder, file) = self._world, self._world.scenario, split(name)
        seconds = script.save_seconds * world.random.uniform(0.3, 0.9) / script.ranks_per_worker
        if not await self._volume.carry(seconds, is_cancelled):
            raise OSError("the transfer is no longer wanted")
        await self._finish_upload(is_cancelled)
        self._folder_to_write(done_files.folder(folder))  # a volume has the draft there
        self._publish("writing", folder, file, data := source.read())
        self._folders.setdefault(folder, {})[file] = data

    async def _finish_upload(self, _is_cancelled):
        await self.travel(writes=True)

    async def download(self, name, destination):
        data = await self.read(name)
        return None if data is None else destination.write(data)

    async def probe(self, write):
        await self.travel(write)


def measured(name, data):
    """Returns the size and checksum of a file with this content."""
    return File(name, len(data), checksum_text(zlib.crc32(data)))
