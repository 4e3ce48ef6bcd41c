"""Object storage and a pod's stage, as `storage.bucket` and `storage.stage` behave."""

from laststep_sidecar.storage.repository import Damage, Missing
from tests.simulation.kernel import sleep
from tests.simulation.scenario import shard_name
from tests.simulation.volume import SLOW_SAVE_SECONDS, Files, measured

# How long the client repeats a request to a bucket that is away, before it raises.
REQUEST_PATIENCE_SECONDS = 3.0
UPLOAD_PATIENCE_SECONDS = 180.0
UPLOAD_BACKOFF_SECONDS = 2.0


class Bucket(Files):
    """Unlike a volume it has no folders of its own, and it can be out of reach."""

    async def _travel(self, writes=False):
        if self._volume.is_away:
            await sleep(self._world.random.random() * REQUEST_PATIENCE_SECONDS)
        if self._volume.is_away:
            raise OSError("error sending request: connection refused")
        await super()._travel(writes)

    def _folder(self, folder):
        return self._folders.get(folder, {})

    def _folder_to_write(self, folder):
        return self._folders.setdefault(folder, {})

    async def folders(self):
        return [folder for folder in await super().folders() if self._folders[folder]]


class Stage:
    """The sidecar's side of the pod's disk, which the ranks write to and read from."""

    def __init__(self, world, process, bucket):
        self._world, self._process, self._bucket = world, process, bucket
        self._local = process.pod.disk.folders

    async def upload(self, name, declared):
        world, files = self._world, dict(self._local.get(name, {}))
        if not files:
            raise FileNotFoundError(f"{name} is not on the stage")
        seconds = world.scenario.save_seconds * world.random.uniform(0.3, 0.9)
        await sleep(seconds + world.volume.slowness(SLOW_SAVE_SECONDS))
        patience = world.kernel.now + UPLOAD_PATIENCE_SECONDS
        while world.volume.is_away and world.kernel.now < patience:
            await sleep(UPLOAD_BACKOFF_SECONDS)
        for file, data in files.items():
            await self._bucket.write(f"{name}/{file}", data)
        size = world.facts.checkpoints[name].world_size
        world.tell("finished", name, [rank for rank in range(size) if shard_name(rank) in files])
        return tuple(measured(file, data) for file, data in files.items())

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
        for name in [folder for folder in self._local if folder]:
            if unwanted(name):
                await sleep(self._process.latency(0.01))
                self._local.pop(name, None)
