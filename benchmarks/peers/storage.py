"""Runs a bucket that can be throttled or turned off, and that counts the bytes read from it."""

import collections
import contextlib
import math
import os
import socket
import tempfile
import threading
import time
from pathlib import Path

from tests.support import s3

SLOW_MIB_PER_SECOND = 20
_PIECE_BYTES = 256 << 10
_SMALL_BYTES = 16 << 10


@contextlib.contextmanager
def bucket(parent, mib_per_second=SLOW_MIB_PER_SECOND):
    """Yields a new `Storage` on a MinIO of its own, in a temporary folder under `parent`."""
    for name in s3.inherited():
        del os.environ[name]
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        s3.Minio(Path(folder)) as minio,
        Storage(minio, mib_per_second) as storage,
    ):
        yield storage


class Storage(s3.Proxy):
    """A bucket behind a proxy whose connections all share one rate, in both directions."""

    def __init__(self, minio, mib_per_second=math.inf):
        super().__init__(minio)
        self.minio, self.mib_per_second = minio, mib_per_second
        self.path = f"s3://{minio.new_bucket()}/job"
        self.read = collections.Counter()
        """The bytes of the answers to GET requests, as `data` (the ranks' files) or `metadata`."""
        self._lock, self._free_at = threading.Lock(), 0.0

    def environ(self, direct=False):
        """Returns the variables that lead a client to the proxy, or with `direct` past it."""
        return s3.environ(self.minio.url if direct else self.url)

    @contextlib.contextmanager
    def turned_off(self):
        """Closes every connection unanswered during the block."""
        self.rule = lambda request: "drop"
        try:
            yield
        finally:
            self.rule = lambda request: None

    @contextlib.contextmanager
    def unthrottled(self):
        """Lifts the limit on the rate during the block."""
        limit, self.mib_per_second = self.mib_per_second, math.inf
        try:
            yield
        finally:
            self.mib_per_second = limit

    def get_request(self):
        stream, address = super().get_request()
        metered = _Metered(fileno=stream.detach())
        metered.storage = self
        return metered, address

    def handle_error(self, request, address):
        """Ignores a failed connection, since the benchmarks kill clients in mid-upload."""

    def carry(self, size, kind=None):
        """Waits until `size` bytes have had their turn, and counts them if they have a `kind`."""
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic() - 0.01)
            due = self._free_at = self._free_at + size / (1 << 20) / self.mib_per_second
            if kind:
                self.read[kind] += size
        if size > _SMALL_BYTES:  # as with fair queueing, a small request passes the large ones
            time.sleep(max(due - time.monotonic(), 0))


class _Metered(socket.socket):
    """One connection to a `Storage`, which carries one request."""

    _request_line = None

    def recv_into(self, buffer):
        count = super().recv_into(buffer, min(len(buffer), _PIECE_BYTES))
        self._request_line = self._request_line or bytes(buffer[:count]).partition(b"\r")[0]
        self.storage.carry(count)
        return count

    def sendall(self, data):
        kind = None
        if self._request_line.startswith(b"GET"):
            kind = "data" if b"/rank-" in self._request_line else "metadata"
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            self.storage.carry(len(piece), kind)
            super().sendall(piece)
