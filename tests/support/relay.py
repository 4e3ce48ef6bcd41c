"""Relays TCP on loopback, and can go silent as a broken load balancer does."""

import asyncio
import contextlib
from urllib.parse import urlsplit


class Relay:
    """A TCP proxy in front of the given URL. Clients connect to its attribute `url`."""

    def __init__(self, url):
        self._target = urlsplit(url)
        self._tasks = set()
        self._muted = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"{self._target.scheme}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def mute(self):
        """Drops all responses on the connections that are open now, but passes requests on."""
        self._muted = set(self._tasks)

    def cut(self):
        """Closes the connections that are open now."""
        for task in self._tasks:
            task.cancel()

    async def _serve(self, client_reader, client_writer):
        task = asyncio.current_task()
        self._tasks.add(task)

        async def copy(reader, writer, mutable):
            with contextlib.suppress(OSError):
                while data := await reader.read(1 << 16):
                    if not (mutable and task in self._muted):
                        writer.write(data)
                        await writer.drain()
            if not (mutable and task in self._muted):
                writer.close()

        with (
            contextlib.closing(client_writer),
            contextlib.suppress(OSError, asyncio.CancelledError),
        ):
            reader, writer = await asyncio.open_connection(self._target.hostname, self._target.port)
            with contextlib.closing(writer):
                await asyncio.gather(
                    copy(client_reader, writer, False), copy(reader, client_writer, True)
                )
