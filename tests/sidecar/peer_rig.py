"""Extends the rig with memory tiers, peers, replacements, and a storage that a test holds back."""

import asyncio
import dataclasses
import itertools
import os
import secrets
from pathlib import Path

from laststep_common.formats import shared_memory
from laststep_common.memory_allocator import Allocator
from laststep_common.protocol import messages
from laststep_sidecar.coordinator.checkpoints.protection import QUICK_STORAGE_PATIENCE_SECONDS
from laststep_sidecar.storage import shards
from laststep_sidecar.storage.backends import parallel
from laststep_sidecar.storage.locations import open_pod_tiers, open_repository
from laststep_sidecar.storage.manifest import RESERVED, step_of
from laststep_sidecar.storage.tiers.peer import PeerTier
from laststep_store.schema import keys
from laststep_store.schema.records import Attempt, Peer, Peers, Policy
from tests.sidecar.rig import Pod, Rank, Rig, interrupted, until

PREPARE = """
from laststep_common.formats import shared_memory
shared_memory.announce(shared_memory.folder(), {size})
def load(checkpoint):
    state.loaded_from = checkpoint.directory.resolve().parent
    Weights.load(state, checkpoint)
state.load = load
"""


class _Intercepted:
    """Passes each call of a target's coroutine methods to `intercept`, as `_Tapped` does."""

    def __init__(self, target, intercept):
        self._target, self._intercept = target, intercept

    def __getattr__(self, name):
        method = getattr(self._target, name)
        if not asyncio.iscoroutinefunction(method):
            return method

        # A coroutine function again, so that one `_Intercepted` can wrap another.
        async def intercepted(*arguments, **options):
            return await self._intercept(name, arguments, lambda: method(*arguments, **options))

        return intercepted


class Storage:
    """Stands between the sidecars and the job's storage, and counts what they move."""

    def __init__(self):
        self.holds = lambda pod, name: False
        """Says which uploads wait. They can be cancelled meanwhile."""
        self.is_off = False
        self.uploaded, self.downloaded = [], []
        """The pod and the name of each of the ranks' files that has been written, or read."""

    def hold(self, steps=None):
        """Makes the uploads of the saves at these steps wait, or of all saves."""
        self.holds = lambda pod, name: steps is None or step_of(name.partition("/")[0]) in steps

    def release(self):
        self.holds, self.is_off = lambda pod, name: False, False

    async def intercept(self, pod, operation, arguments, proceed):
        if operation == "upload":
            await parallel.unless(arguments[2], self._turn(pod, arguments[1]))
        if self.is_off:
            raise OSError("the storage is off")
        result = await proceed()
        if operation == "upload":
            self.uploaded.append((pod, arguments[1]))
        elif operation in ("download", "measure") and RESERVED not in arguments[0]:
            self.downloaded.append((pod, arguments[0]))
        return result

    async def _turn(self, pod, name):
        while self.holds(pod, name) and not self.is_off:
            await asyncio.sleep(0.01)


class PeerPod(Pod):
    """A pod on a node of its own, with a memory tier and its launcher's allocator.

    Its `tap` also sees the operations on its folders and its peers, as in "memory link".
    """

    def __init__(self, rig, worker):
        self.node, self.leaving, self.ranks = f"node-{secrets.token_hex(4)}", False, []
        self.memory = rig.path.with_name(f"memory-{self.node}")
        self.memory.mkdir()
        self.allocator = Allocator(self.memory)
        super().__init__(rig, worker)

    def start_sidecar(self):
        self.killed = asyncio.Event()
        super().start_sidecar()

    def kill_sidecar(self):
        self.rig.call_soon(lambda: (self.serving.cancel(), self.killed.set()))
        super().kill_sidecar()

    def tapped(self, target, label):
        """Returns `target` behind the pod's tap. A killed sidecar cannot clean up through it."""
        killed = self.killed

        async def intercept(operation, arguments, proceed):
            if killed.is_set():
                raise asyncio.CancelledError
            return await self.tap(f"{label} {operation}", arguments, proceed)

        return _Intercepted(target, intercept)

    def close(self):
        super().close()
        self.allocator.close()

    def stop_ranks(self):
        for rank in self.ranks:
            rank.kill()
        self.ranks = []
        shared_memory.forget_ranks(self.memory)
        self.set_launcher(running=False)

    @property
    def shards(self):
        """Returns the step and the first rank of each shard that the sidecar holds."""
        held = self.service.sidecar.worker.holdings.shards
        return sorted((step_of(key.name), key.first_rank) for key in held)

    @property
    def files(self):
        """Returns the paths of the ranks' files in the pod's memory and on its disk."""
        # Unlike `Path.glob`, this passes over a folder that is deleted meanwhile.
        walks = itertools.chain(os.walk(self.memory), os.walk(self.stage))
        paths = (Path(folder, name) for folder, _, names in walks for name in names)
        return sorted(path for path in paths if path.match("weights-*"))

    def copy_of(self, step, rank):
        """Returns the file in which the sidecar keeps what a rank saved at a step."""
        (file,) = self.memory.glob(f"{shards.FOLDER_PREFIX}step-{step:09d}-*/weights-{rank}")
        return file


class PeerRig(Rig):
    """Runs a job whose pods outlive its attempts. `place` is a volume or a bucket."""

    def __init__(self, folder, place):
        super().__init__(folder / "checkpoints")
        self.place, self.storage, self.live = place, Storage(), []

    def open_repository(self, path, pod):
        repository = open_repository(path)
        stored = _Intercepted(repository.files, lambda *call: self.storage.intercept(pod, *call))
        repository.files = pod.tapped(stored, "storage")
        return repository

    def open_tiers(self, pod):
        pod.stage.mkdir(exist_ok=True)
        tiers = open_pod_tiers(str(pod.stage), str(pod.memory))
        tiers.memory.files = pod.tapped(tiers.memory.files, "memory")
        return dataclasses.replace(
            tiers, connect=lambda *arguments: pod.tapped(PeerTier(*arguments), "peer")
        )

    # What the operator and the kubelets would do.

    def add_pod(self, worker):
        pod = PeerPod(self, worker)
        self._cleanup.callback(pod.close)
        self.live.append(pod)
        self.publish_peers()
        return pod

    def publish_peers(self):
        def listed(pod):
            listener = until(lambda: pod.service.sidecar.worker.listener)
            address = "127.0.0.1", listener.port, listener.key
            return Peer(pod.uid, pod.worker, pod.node, *address, leaving=pod.leaving)

        peers = Peers(tuple(map(listed, self.live)))
        self.commit(self.records.transaction().put(keys.PEERS, peers))

    def lose(self, *pods):
        """Takes pods away at once, with all that they hold."""
        for pod in pods:
            pod.close()
            pod.stop_ranks()
            self.live.remove(pod)
            self.commit(self.records.transaction().delete(keys.ALIVE + pod.uid))
        self.publish_peers()

    def restart_sidecar(self, pod):
        pod.start_sidecar()
        self.publish_peers()

    def launch(self, workers=2, ranks=1, size=8, **policy):
        """Starts the first attempt. Each rank announces that its saves take `size` bytes."""
        self._ranks_per_worker, self._size = ranks, size
        self._policy = Policy(**{"path": self.place.url, "peer_copies": "always", **policy})
        return self.launch_next([self.add_pod(worker) for worker in range(workers)])

    def launch_next(self, pods):
        self.pods, count = pods, self._ranks_per_worker
        self.attempt = attempt = Attempt(
            job_uid="job",
            number=next(self._numbers),
            token=secrets.token_hex(8),
            stage="running",
            members=tuple(pod.uid for pod in pods),
            ranks_per_worker=count,
            policy=self._policy,
            must_resume=bool(self.records.commits),
        )
        transaction = self.records.transaction().put(keys.ATTEMPT, attempt)
        self.commit(transaction.put(keys.TOKEN, attempt.token.encode()))
        for index, pod in enumerate(pods):
            until(lambda pod=pod: pod.service.sidecar.worker.is_in(attempt))
            pod.set_launcher(token=attempt.token, running=True)
            pod.ranks = [self.spawn(index * count + local, pod) for local in range(count)]
        self.ranks = [rank for pod in pods for rank in pod.ranks]
        for rank in self.ranks:
            rank.begin(PREPARE.format(size=self._size), mode="exec")
        return self.ranks

    def spawn(self, rank, pod):
        process = Rank(
            {
                "RANK": str(rank),
                "LOCAL_RANK": str(rank % self._ranks_per_worker),
                "WORLD_SIZE": str(self.attempt.world_size),
                messages.SOCKET_VARIABLE: str(pod.socket),
                messages.TOKEN_VARIABLE: self.attempt.token,
                shared_memory.FOLDER_VARIABLE: str(pod.memory),
            }
        )
        self._cleanup.callback(process.kill)
        return process

    def give_notice(self, *pods):
        for pod in pods:
            pod.leaving = True
        self.publish_peers()
        self.notice()

    def end(self):
        """Stops the ranks, and ends the attempt."""
        for pod in self.live:
            pod.stop_ranks()
        self.attempt = dataclasses.replace(self.attempt, stage="ended")
        ending = self.records.transaction().put(keys.ATTEMPT, self.attempt).delete(keys.TOKEN)
        self.commit(ending.delete(keys.REQUESTS, prefix=True))

    def replace_lost(self):
        """Returns the next attempt's members: the pods that stay, and new ones for the others."""
        staying = {pod.worker: pod for pod in self.live if not pod.leaving}
        return [staying.get(pod.worker) or self.add_pod(pod.worker) for pod in self.pods]

    def resume(self, pods=None):
        """Starts the next attempt, and returns the step from which all of its ranks resume."""
        self.launch_next(pods or self.replace_lost())
        return self.resumed(self.begin("join()"))

    def resumed(self, joining):
        (step,) = {future.result(30) for future in joining}
        assert set(self.all("state.value")) == {step}
        return step

    def skip(self, seconds):
        self.clock.ahead += seconds
        for pod in self.live:
            self.call_soon(pod.service.wake)

    # Steps that many tests take.

    def save_for_notice(self, *pods):
        """Gives a notice, and returns the sync step and the futures of the training loops."""
        self.give_notice(*pods)
        step = self.decision().step
        return step, self.begin(f"train({step + 1})")

    def await_exit(self, training):
        """Waits until the ranks exit on a protected save, without the wait for a quick commit."""
        self.protected(self.decision().step)
        self.skip(QUICK_STORAGE_PATIENCE_SECONDS)
        assert interrupted(training)

    def hand_over(self, *pods):
        """Ends the attempt on a protected save for these pods' notice, and returns its step."""
        step, training = self.save_for_notice(*pods)
        self.await_exit(training)
        self.end()
        self.lose(*pods)
        return step

    def protected(self, step):
        return self._checkpoint_state(lambda s: s.protected and s.protected.save.step == step)

    def durable(self, step):
        """Waits until the save at this step is committed, and nothing inherited is left."""
        until(lambda: step in [commit.step for commit in self.records.history()])
        return self._checkpoint_state(lambda s: s.ready and not s.inherited and not s.protected)

    def assert_storage_holds(self, *steps):
        """Waits until the storage has good checkpoints at these steps, and nothing else."""
        names = [commit.name for commit in self.records.history() if commit.step in steps]
        until(lambda: self.folders() == sorted(names))
        assert self.place.steps() == list(steps)

    def folders(self):
        return sorted(self.call(open_repository(self.place.url).files.folders()))
