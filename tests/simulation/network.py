"""Models the network between two sidecars, as `PeerTier` and `PeerServer` use it."""

from asyncio import CancelledError

from laststep_sidecar.storage.tiers.interface import PeerError
from laststep_sidecar.storage.tiers.peer import CONNECT_SECONDS
from laststep_sidecar.storage.tiers.peer_server import WORKING_SECONDS
from laststep_sidecar.storage.tiers.wire import SILENCE_SECONDS
from tests.simulation.kernel import sleep
from tests.simulation.volume import measured

MESSAGE_SECONDS = 0.01
POLL_SECONDS = 0.1


class PeerLink:
    """Implements `Tier` for another pod, by calling the real `ShardHost` of its sidecar."""

    def __init__(self, world, process, peer, sender):
        self._world, self._process, self._peer, self._sender = world, process, peer, sender
        self._pod = world.api.pod(peer.uid)

    def _error(self, why):
        return PeerError(f"worker {self._peer.worker} on {self._peer.node}: {why}")

    @property
    def _is_cut(self):
        """Whether no packet gets through, so that not even a closed connection is noticed."""
        return not self._process.host.reaches(self._pod.node)

    async def _hear_from(self, server, patience=SILENCE_SECONDS):
        """Waits for one message from the other sidecar, or raises `PeerError`."""
        kernel = self._world.kernel
        await sleep(self._process.latency(MESSAGE_SECONDS))
        deadline = kernel.now + patience
        while self._is_cut or (server.alive and server.paused_until > kernel.now):
            if kernel.now >= deadline:
                raise self._error("timed out")
            await sleep(0.5)
        if not server.alive:
            raise self._error("the connection was closed")

    async def _connect(self):
        """Returns the sidecar that listens at the peer's address, or raises `PeerError`."""
        server = self._pod.sidecar
        await self._hear_from(server, CONNECT_SECONDS if self._is_cut else SILENCE_SECONDS)
        if server.core.worker.listener.port != self._peer.port:
            raise self._error("connection refused")
        return server

    async def describe(self, key):
        return (await self._connect()).core.host.describe(key)

    async def get(self, key, file, destination):
        world, server = self._world, await self._connect()
        try:
            data = server.core.host.open(key, file.name).read()
        except OSError:
            return None
        ends = server.pod, self._process.pod
        world.transfers.append(ends)
        world.publish("transferring", *ends, key.name, file.name)
        try:
            seconds = world.scenario.transfer_seconds / world.scenario.ranks_per_worker
            await sleep(seconds * world.random.uniform(0.5, 1))
            await self._hear_from(server)
        finally:
            world.transfers.remove(ends)
        destination.write(data)
        return measured(file.name, data)

    async def put(self, shard, _source, is_cancelled):
        server = await self._connect()
        request = Acceptance(self._world, server, self._process, shard, self._sender)
        try:
            while not request.done:
                if is_cancelled():
                    raise OSError("the transfer is no longer wanted")
                await sleep(POLL_SECONDS)
                await self._hear_from(server)
        finally:
            request.is_awaited = False
        if request.error:
            raise self._error(request.error)


class Acceptance:
    """A sidecar's work on a request to take a copy, which ends if the sender hangs up."""

    def __init__(self, world, server, client, shard, sender):
        self._world, self._server, self._client = world, server, client
        self.done, self.error, self.is_awaited = False, None, True
        self._task = world.kernel.spawn(self._accept(shard, sender), server)
        server.after(WORKING_SECONDS, self._send_sign_of_life)

    def _send_sign_of_life(self):
        if self.done:
            return
        if self.is_awaited and (self._client.alive or not self._client.host.kubelet.alive):
            self._server.after(WORKING_SECONDS, self._send_sign_of_life)
        else:
            self._task.cancel()

    async def _accept(self, shard, sender):
        core = self._server.core
        is_new = core.host.describe(shard.key) is None
        try:
            await core.host.accept(shard, sender)
        except (OSError, CancelledError) as error:
            self.error = str(error) or "cancelled"
        else:
            if is_new:
                self._world.publish("copied", self._server.pod, shard.key.name, sender)
        self.done = True
