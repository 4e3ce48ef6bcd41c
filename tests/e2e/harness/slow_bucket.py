"""Provides a bucket whose uploads a test holds back."""

import contextlib
import threading

from tests.storage.runs import BucketPlace
from tests.support import s3


class SlowBucket(s3.Proxy):
    """A proxy on `host` at which the uploads of saves wait while `open` is not set."""

    def __init__(self, minio, host):
        self._host = host
        super().__init__(minio)
        self.url = f"http://{host}:{self.server_port}"
        self.place, self.open = BucketPlace(minio), threading.Event()
        self.open.set()
        self.rule = self._hold
        # Without the longer timeout, a sidecar would take the bucket for broken.
        variables = s3.environ(self.url) | {"AWS_READ_TIMEOUT": "1h"}
        self.env = [{"name": name, "value": value} for name, value in variables.items()]

    def server_bind(self):
        self.server_address = self._host, 0
        super().server_bind()

    def handle_error(self, *_):
        """Stays silent, since pods that have gone leave their connections broken."""

    def _hold(self, request):
        if request.method in ("PUT", "POST") and "/step-" in request.path:
            self.open.wait()

    @property
    def downloads(self):
        """Returns the paths of the ranks' files that have been read."""
        paths = (each.path for each in self.requests if each.method == "GET")
        return [path for path in paths if "/step-" in path and "/laststep." not in path]


@contextlib.contextmanager
def slow_bucket(folder, monkeypatch, host="127.0.0.1"):
    """Yields a `SlowBucket` on a MinIO of its own, which this process reaches directly."""
    for name in s3.inherited():
        monkeypatch.delenv(name)
    with s3.Minio(folder) as minio, SlowBucket(minio, host) as bucket:
        for name, value in s3.environ(minio.url).items():
            monkeypatch.setenv(name, value)
        try:
            yield bucket
        finally:
            bucket.open.set()
