"""Implements the tier for another pod's memory. `peer_server.py` is the other end."""

import contextlib
import mmap
import socket
import threading
from collections.abc import Iterator
from typing import BinaryIO

from zlib_ng import zlib_ng

from laststep_common.formats.files import checksum_text
from laststep_common.protocol.messages import File
from laststep_sidecar.storage.backends import parallel
from laststep_sidecar.storage.backends.interface import IsCancelled
from laststep_sidecar.storage.backends.volume import write_at
from laststep_sidecar.storage.shards import Shard, ShardKey
from laststep_sidecar.storage.tiers import wire
from laststep_sidecar.storage.tiers.interface import PeerError, Sender, Source
from laststep_sidecar.storage.tiers.wire import Channel, Reply, Request
from laststep_store.schema.records import Peer

CONNECT_SECONDS = 3.0
_CHUNK_BYTES = 256 << 10  # small enough to be checksummed and written from a core's own cache


class PeerTier:
    """Implements `Tier` for another pod of the job. Each file travels on its own thread."""

    def __init__(self, peer: Peer, sender: Sender) -> None:
        self._peer, self._sender = peer, sender

    async def describe(self, key: ShardKey) -> Shard | None:
        """Returns the description of a shard if the peer has a whole copy, and otherwise `None`."""

        def ask() -> Shard | None:
            with self._asking(Request(kind="describe", key=key)) as (_, channel):
                return _reply(channel).shard

        return await parallel.in_thread(ask)

    async def get(self, key: ShardKey, file: File, destination: BinaryIO) -> File | None:
        """Copies one of a shard's files from the peer, and computes its checksum on the way."""

        def download(descriptor: int, stopped: threading.Event) -> File | None:
            with self._asking(Request(kind="get", key=key, file=file.name)) as (stream, channel):
                if (size := _reply(channel).size) != file.size:  # only that much is allocated
                    return None if size is None else File(file.name, size)
                crc = _receive(stream, descriptor, size, stopped)
            return File(file.name, size, checksum_text(crc))

        return await parallel.with_descriptor(destination, download)

    async def put(self, shard: Shard, source: Source, is_cancelled: IsCancelled) -> None:
        """Asks the peer to fetch a shard from this pod, and waits until it has a verified copy.

        The peer fetches the files itself, so no pod can write into another's memory.
        """
        stopped = threading.Event()
        request = Request(kind="accept", key=shard.key, shard=shard, sender=self._sender)

        def ask() -> None:
            with self._asking(request) as (_, channel):
                while _reply(channel).working and not stopped.is_set():
                    pass

        try:
            await parallel.unless(is_cancelled, parallel.in_thread(ask))
        finally:
            stopped.set()

    @contextlib.contextmanager
    def _asking(self, request: Request) -> Iterator[tuple[socket.socket, Channel]]:
        """Connects to the peer and sends a request. Every error names the peer."""
        peer = self._peer
        try:
            with (
                socket.create_connection((peer.host, peer.port), CONNECT_SECONDS) as stream,
                wire.authenticated(stream, peer.key, listens=False) as channel,
            ):
                channel.send(request)
                yield stream, channel
        except OSError as error:
            raise PeerError(f"worker {peer.worker} on {peer.node}: {error}") from None


def _reply(channel: Channel) -> Reply:
    """Waits for the next reply, and raises the error that it reports, if any."""
    reply = channel.receive(Reply)
    if reply.error:
        raise OSError(reply.error)
    return reply


def _receive(stream: socket.socket, descriptor: int, size: int, stopped: threading.Event) -> int:
    """Writes the next `size` bytes from a connection to a file, and returns their CRC-32."""
    chunk = memoryview(mmap.mmap(-1, _CHUNK_BYTES, flags=mmap.MAP_PRIVATE))
    done = crc = 0
    while done < size and not stopped.is_set():
        count = stream.recv_into(chunk, min(size - done, _CHUNK_BYTES), socket.MSG_WAITALL)
        if not count:
            raise EOFError
        crc = zlib_ng.crc32(chunk[:count], crc)
        write_at(descriptor, chunk[:count], done)
        done += count
    return crc
