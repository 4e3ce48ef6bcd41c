"""Provides the volume and the bucket for the chaos run's checkpoints, each with its faults."""

import contextlib
import os
import time

from tests.support import s3

SLOW_REQUEST_SECONDS = 0.7


class SharedVolume:
    """A folder that all pods mount, which can be made read-only or slow."""

    name = "volume"
    ranks_write_to_it = True

    def __init__(self, cluster):
        self._folder = cluster.volume.path / self.name
        self.path = f"/shared/{self.name}/checkpoints"
        """The checkpoint path inside the pods."""
        self.location = self._folder / "checkpoints"
        """The same folder's path on the host."""
        self.variables = {}

    def refuse_writes(self):
        """Makes the folder read-only, even for root, since containers have no capabilities."""
        self._mode = self.location.stat().st_mode
        self.location.chmod(0o555)

    def slow_down(self):
        """Makes the trainer take several seconds longer over each save."""
        (self._folder / "slow").touch()

    def heal(self):
        (self._folder / "slow").unlink(missing_ok=True)
        if not self.location.stat().st_mode & 0o200:
            self.location.chmod(self._mode)


class Bucket:
    """A bucket of a real MinIO, which the pods reach through a proxy."""

    name = "bucket"
    ranks_write_to_it = False

    def __init__(self, minio, proxy):
        self._proxy = proxy
        self.path = self.location = f"s3://{minio.new_bucket()}/checkpoints"
        self.variables = s3.environ(proxy.url)

    def refuse_writes(self):
        self._proxy.rule = lambda request: None if request.method in ("GET", "HEAD") else "deny"

    def slow_down(self):
        self._proxy.rule = lambda _request: time.sleep(SLOW_REQUEST_SECONDS)

    def go_away(self):
        self._proxy.rule = lambda _request: "drop"

    def heal(self):
        self._proxy.rule = lambda _request: None


@contextlib.contextmanager
def bucket(directory):
    """Starts MinIO, and points this process's S3 clients at it, past the proxy."""
    directory.mkdir()
    with s3.Minio(directory) as minio, s3.Proxy(minio) as proxy:
        proxy.handle_error = lambda *_: None  # killed sidecars leave their connections broken
        for name in s3.inherited():
            del os.environ[name]
        os.environ.update(s3.environ(minio.url))
        yield Bucket(minio, proxy)
