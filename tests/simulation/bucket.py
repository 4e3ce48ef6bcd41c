"""Models object storage and a pod's staging directory, as `Bucket` and `BucketStaging` behave."""

from pydantic import TypeAdapter

from laststep_common.formats import done_files
from laststep_sidecar.storage.repository import Damage, Missing
from laststep_sidecar.storage.uncommitted import Done
from tests.simulation.kernel import sleep
from tests.simulation.volume import OPERATION_SECONDS, SLOW_SAVE_SECONDS, Files, measured

# How long the client repeats a request to a bucket that is away, before it raises.
REQUEST_PATIENCE_SECONDS = 3.0
UPLOAD_PATIENCE_SECONDS = 180.0
CANCEL_SECONDS = 0.5

_DONE = TypeAdapter(Done)


class Bucket(Files):
    """A `StorageBackend` that, unlike a volume, has no empty folders and can be unreachable."""

    async def travel(self, writes=False):
        if self._volume.is_away:
            await sleep(self._world.random.random() * REQUEST_PATIENCE_SECONDS)
        if self._volume.is_away:
            raise OSError("error sending request: connection refused")
        await super().travel(writes)

    def _folder(self, folder):
        return self._folders.get(folder, {})

    def _folder_to_write(self, folder):
        return self._folders.setdefault(folder, {})

    async def folders(self):
        return [folder for folder in await super().folders() if self._folders[folder]]


class Staging:
    """Implements `Staging` on the pod's disk, which the ranks write to and read from."""

    def __init__(self, world, process, bucket):
        self._world, self._process, self._bucket = world, process, bucket
        self._local = process.pod.disk.folders
        self._cancelled = False

    async def probe(self, write):
        await self._bucket.travel(write)

    async def upload(self, name, _declared):
        world, volume = self._world, self._world.volume
        self._cancelled, files = False, dict(self._require_staged(name))
        seconds = world.scenario.save_seconds * world.random.uniform(0.3, 0.9)
        done = world.kernel.now + seconds + volume.slowness(SLOW_SAVE_SECONDS)
        patience = done + UPLOAD_PATIENCE_SECONDS
        while (now := world.kernel.now) < done or (volume.is_away and now < patience):
            await sleep(min(done - now, CANCEL_SECONDS) if now < done else CANCEL_SECONDS)
            if self._cancelled:
                raise TimeoutError
        for file, data in files.items():
            await self._bucket.write(f"{name}/{file}", data)
        self._require_staged(name)
        return tuple(measured(file, data) for file, data in files.items())

    def cancel_upload(self):
        self._cancelled = True

    def _require_staged(self, name):
        if name not in self._local or done_files.SUPERSEDED in self._done_files(name):
            raise FileNotFoundError(f"{name} is no longer in the staging directory")
        return self._local[name]

    def _done_files(self, name):
        return self._local.get(done_files.folder(name), {})

    async def finished(self, ranks):
        await sleep(self._process.latency(OPERATION_SECONDS))
        return {
            name: [_DONE.validate_json(files[file]).result for file in done_files.finished(files)]
            for name in self._local
            if done_files.status_of(files := self._done_files(name), ranks) in done_files.WHOLE
        }

    async def checkpoints(self):
        await sleep(self._process.latency(OPERATION_SECONDS))
        return {folder.removeprefix(done_files.PREFIX) for folder in self._local if folder}

    async def fetch(self, name, files):
        for file in files:
            path, data = f"{name}/{file.name}", self._local.get(name, {}).get(file.name)
            if data is None or measured(file.name, data).checksum != file.checksum:
                data = await self._bucket.read(path)
            if data is None:
                raise Missing(path)
            self._local.setdefault(name, {})[file.name] = data
            if measured(file.name, data).checksum != file.checksum:
                raise Damage(path, "does not match its checksum")

    async def clear(self, unwanted):
        for folder in [folder for folder in self._local if folder]:
            if unwanted(folder.removeprefix(done_files.PREFIX)):
                self._local.pop(folder, None)
                await sleep(self._process.latency(OPERATION_SECONDS))
