"""Models object storage, as the back end `Bucket` behaves."""

from tests.simulation.kernel import sleep
from tests.simulation.volume import PIECE_SECONDS, Files

# How long the client repeats a request to a bucket that is away, before it raises.
REQUEST_PATIENCE_SECONDS = 3.0
UPLOAD_PATIENCE_SECONDS = 180.0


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

    async def make_folder(self, folder):
        """Does nothing, since a bucket has no folders."""

    async def _finish_upload(self, is_cancelled):
        kernel = self._world.kernel
        patience = kernel.now + UPLOAD_PATIENCE_SECONDS
        while self._volume.is_away and kernel.now < patience:
            await sleep(PIECE_SECONDS)
            if is_cancelled():
                raise OSError("the transfer is no longer wanted")
        await self.travel(writes=True)
