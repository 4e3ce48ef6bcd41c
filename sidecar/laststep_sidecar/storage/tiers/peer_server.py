"""Serves the requests of the job's other sidecars, with a thread for each connection."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable

from laststep_common.log_once import LogOnce
from laststep_sidecar.storage.tiers import wire
from laststep_sidecar.storage.tiers.interface import Host, Sender
from laststep_sidecar.storage.tiers.wire import Channel, Reply, Request
from laststep_store.schema.records import Listener

log = logging.getLogger(__name__)

# Further connections wait in the kernel's queue, so that they cannot exhaust the sidecar's memory.
MAX_CONNECTIONS = 512
BACKLOG = 4096
WORKING_SECONDS = 0.5
ACCEPT_RETRY_SECONDS = 0.1

Serve = Callable[[Request, socket.socket, Channel], None]


class PeerServer:
    """Listens on a free port of `address`, and answers whoever knows `listener.key`."""

    def __init__(self, host: Host, address: str, serve_caches: Serve | None = None) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._host, self._serve_caches = host, serve_caches
        self._socket = socket.create_server((address, 0), family=family, backlog=BACKLOG)
        self._socket.setblocking(False)
        self.listener = Listener(self._socket.getsockname()[1], secrets.token_urlsafe(16))
        self._streams: set[socket.socket] = set()
        self._copies: set[concurrent.futures.Future[None]] = set()
        """The copies that the host is taking."""
        self._refusals = LogOnce(log)

    async def run(self) -> None:
        """Accepts connections until cancelled, and then breaks off those that are open."""
        loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(MAX_CONNECTIONS)

        def close(stream: socket.socket) -> None:
            self._streams.discard(stream)
            stream.close()
            slots.release()

        def serve(stream: socket.socket) -> None:
            try:
                self._serve(stream, loop)
            finally:
                try:
                    loop.call_soon_threadsafe(close, stream)
                except RuntimeError:  # the loop has ended
                    stream.close()

        try:
            while await slots.acquire():
                stream = await self._next_connection()
                self._streams.add(stream)
                threading.Thread(target=serve, args=[stream], daemon=True).start()
        finally:
            self._socket.close()
            for copying in self._copies.copy():
                copying.cancel()
            for stream in self._streams:
                with contextlib.suppress(OSError):
                    stream.shutdown(socket.SHUT_RDWR)

    async def _next_connection(self) -> socket.socket:
        """Waits for a connection. A lack of descriptors passes, and must not end the sidecar."""
        while True:
            try:
                return (await asyncio.get_running_loop().sock_accept(self._socket))[0]
            except OSError as error:
                self._refusals.warning("accept", "cannot accept a peer's connection: %s", error)
            await asyncio.sleep(ACCEPT_RETRY_SECONDS)

    def _serve(self, stream: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        """Answers one connection's request."""
        try:
            with wire.authenticated(stream, self.listener.key, listens=True) as channel:
                request = channel.receive(Request)
                if request.key is None:
                    if self._serve_caches:
                        self._serve_caches(request, stream, channel)
                elif request.kind == "get":
                    self._send_file(request, stream, channel)
                elif request.kind == "accept" and request.shard and request.sender:
                    self._accept(request, request.sender, channel, loop)
                else:
                    channel.send(Reply(shard=self._host.describe(request.key)))
        except PermissionError as error:
            self._refusals.warning("refused", "refused a connection: %s", error)
        except OSError as error:  # the peer reports its own failure, and tries again
            log.debug("a peer's connection has failed: %s", error)

    def _send_file(self, request: Request, stream: socket.socket, channel: Channel) -> None:
        assert request.key
        try:
            file = self._host.open(request.key, request.file)
        except OSError:
            channel.send(Reply())
            return
        with file:
            size, sent = os.fstat(file.fileno()).st_size, 0
            channel.send(Reply(size=size))
            while count := os.sendfile(stream.fileno(), file.fileno(), sent, size):
                sent += count

    def _accept(
        self, request: Request, sender: Sender, channel: Channel, loop: asyncio.AbstractEventLoop
    ) -> None:
        """Has the host take a copy of a shard, for as long as the sender stays connected."""
        assert request.shard
        copying = asyncio.run_coroutine_threadsafe(self._host.accept(request.shard, sender), loop)
        self._copies.add(copying)
        try:
            while not concurrent.futures.wait([copying], WORKING_SECONDS).done:
                channel.send(Reply(working=True))
            error = "its sidecar is stopping" if copying.cancelled() else copying.exception()
            channel.send(Reply(error=(str(error) or repr(error)) if error else None))
        finally:
            self._copies.discard(copying)
            copying.cancel()
