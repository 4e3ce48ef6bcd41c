"""Runs a real `Sidecar` as `laststep_sidecar.server` does, with a model of the socket."""

import dataclasses
import math
import operator

from laststep_sidecar.app import Sidecar
from laststep_sidecar.storage.repository import Repository
from laststep_sidecar.worker.state import Identity
from laststep_store.kv.interface import Changes, StoreUnavailable
from laststep_store.schema import keys
from tests.simulation.bucket import Bucket, Staging
from tests.simulation.etcd import Client
from tests.simulation.kernel import Channel, Flag, Process, sleep
from tests.simulation.scenario import JOB
from tests.simulation.volume import Files

# Rarer than in production: it is cheaper, and shows what relies on a tick to be woken.
TICK_SECONDS = 2.0
REPORT_SECONDS = 1.9
RETRY_SECONDS = 0.5
SOCKET_SECONDS = 0.02
PROGRESS_SECONDS = 0.2

_CONTROL = JOB.prefix + keys.CONTROL
# Production wakes every duty for every change. These are spared what cannot concern them.
_ONLY_ON_TICKS = ("lease", "watchdog", "probe", "prune", "fetch")
_FOR_REPORTS = ("rounds", "resume", "commits", "garbage collection")
_FOR_RANKS = ("report", "queue")
_ONLY_FOR_COORDINATORS = (*_FOR_REPORTS, "watchdog")
_ONLY_FOR_BUCKETS = ("queue", "upload", "probe", "advice", "fetch", "staging", "rescue", "prune")


class SidecarProcess(Process):
    def __init__(self, world, pod):
        super().__init__(pod.node, f"{pod.uid}/sidecar")
        self.pod = pod
        store, identity = Client(world, self), Identity(pod.uid, pod.worker)
        if world.scenario.bucket:
            bucket = Bucket(world, self)
            repository = Repository(bucket, stage=Staging(world, self, bucket))
        else:
            repository = Repository(Files(world, self))
        self.core = Sidecar(JOB, identity, store, self.kernel, lambda _: repository, REPORT_SECONDS)
        self.busy = set()
        # The simulated ranks record no steps, so that duty would have nothing to do.
        idle = ["steps"]
        idle += () if world.scenario.bucket else _ONLY_FOR_BUCKETS
        idle += _ONLY_FOR_COORDINATORS if pod.worker else ()
        tasks = {name: task for name, task in self.core.tasks.items() if name not in idle}
        self._flags = {name: Flag(self.kernel) for name in tasks}
        eager = {name: flag for name, flag in self._flags.items() if name not in _ONLY_ON_TICKS}
        self._eager = list(eager.values())
        self._coordinating = [flag for name, flag in eager.items() if name in _FOR_REPORTS]
        self._for_ranks = [flag for name, flag in eager.items() if name in _FOR_RANKS]
        for name, task in tasks.items():
            self.spawn(self._run_task(name, task))
        store.follow(self.core.watched, self._observe_store)
        self.after(0, self._tick)

    def kill(self):
        self.alive = False
        for link in self.pod.links:
            link.peer = None

    def _tick(self):
        for flag in self._flags.values():
            flag.set()
        self.converse()
        self.after(TICK_SECONDS, self._tick)

    def _wake(self):
        for flag in self._eager:
            flag.set()
        self.converse()

    def _observe_store(self, updates):
        control = False
        for update in updates:
            self.core.observe_store(update)
            control = control or type(update) is not Changes or _touches_control(update)
        if control:
            self._wake()
        else:
            for flag in self._coordinating:
                flag.set()

    async def _run_task(self, name, run_once):
        worker, changed, task = self.core.worker, self._flags[name], self.kernel.task
        while True:
            changed.is_set = False
            outputs, published = worker.outputs()[1:], worker.published
            task.token = worker.attempt and worker.attempt.token
            self.busy.add(name)
            try:
                await run_once()
            except (StoreUnavailable, OSError):
                await sleep(RETRY_SECONDS)
                continue
            self.busy.remove(name)
            if any(map(operator.is_not, worker.outputs()[1:], outputs)):
                self._wake()
            elif worker.published is not published:
                self.converse(ranks=False)
            await changed

    def converse(self, ranks=True):
        core = self.core
        for link in self.pod.links:
            is_launcher = link.hello.rank is None
            if link.peer is None and core.worker.knows(link.hello):
                link.welcome(self, core.worker.refusal(link.hello))
            if link.peer and is_launcher:
                link.order(core.launcher_orders())
            elif link.peer and ranks:
                link.order(core.rank_orders(link.hello.token))

    def observe(self, hello, status):
        worker = self.core.worker
        if hello.rank is None:
            worker.observe_launcher(status)
            self._wake()
        else:
            worker.observe_rank(hello, status, self.kernel.monotonic())
            for flag in self._for_ranks:
                flag.set()

    def hang_up(self, hello):
        if hello.rank is None:
            self.core.worker.attached = False
            self._wake()


def _touches_control(changes):
    return any(key.startswith(_CONTROL) for key in changes.values)


class SidecarConnection:
    """Models the library's connection: it redials, and says its whole state again."""

    def __init__(self, process, pod, hello, status, on_orders, on_refusal):
        self._process, self._pod, self.hello = process, pod, hello
        self._status, self._on_orders, self._on_refusal = status, on_orders, on_refusal
        self._orders = Channel(process, SOCKET_SECONDS, self._receive)
        self.peer = self._said = self._ordered = None
        self._due = math.inf
        pod.links = [*pod.links, self]
        pod.sidecar.after(process.latency(SOCKET_SECONDS), pod.sidecar.converse)

    def welcome(self, peer, refusal):
        if refusal:
            self._leave()
            self._process.after(0, lambda: self._on_refusal(refusal))
            return
        self.peer, self._said, self._ordered = peer, None, None
        self.hello = dataclasses.replace(self.hello, returning=True)
        self.nudge()

    def order(self, orders):
        if orders is not None and orders != self._ordered:
            self._ordered = orders
            self._orders.send(orders)

    def _receive(self, batch):
        for orders in batch:
            self._on_orders(orders)
        self.nudge()

    def nudge(self, seconds=SOCKET_SECONDS):
        lag = self._process.latency(seconds)
        if self._process.kernel.now + lag < self._due:
            self._due = self._process.kernel.now + lag
            self._process.after(lag, self.flush)

    def flush(self):
        self._due = math.inf
        if self.peer and (status := self._status()) != self._said:
            self._said = status
            self.peer.observe(self.hello, status)

    def close(self):
        if peer := self.peer:
            peer.after(0, lambda: peer.hang_up(self.hello))
        self._leave()

    def _leave(self):
        self.peer = None
        self._pod.links = [link for link in self._pod.links if link is not self]
