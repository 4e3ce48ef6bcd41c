"""The operator: the real `plan`, carried out as `laststep_operator.controller.reconciler` does."""

import dataclasses
import math

from laststep_operator.plan.actions import CreatePod, DeletePod, EndTrial, TryEdit
from laststep_operator.plan.objects import Trial
from laststep_operator.plan.planner import plan
from laststep_store.kv.interface import StoreUnavailable
from laststep_store.schema.record_cache import RecordCache, Transaction
from tests.simulation.etcd import Client
from tests.simulation.kernel import Channel, Flag, Host, Process, sleep
from tests.simulation.scenario import JOB, TYPO

API_SECONDS = 0.03
WATCH_SECONDS = 0.2
PAUSE_SECONDS = 0.5
AGAIN_SECONDS = 1.0
ECHO_SECONDS = 5.0


class Controller(Process):
    def __init__(self, world, name):
        super().__init__(Host(world.kernel), name)
        self._world, self._api = world, world.api
        self.deposed = False
        """Another has the Lease, which this one finds out only after its pass."""
        self._trial = None
        self._changed, self._due = Flag(self.kernel), math.inf
        self._cache = {kind: dict(objects) for kind, objects in self._api.objects.items()}
        # Each kind has a watch of its own, so one may be far behind another.
        self._watches = {kind: Channel(self, WATCH_SECONDS, self._hear_api) for kind in self._cache}
        self._api.watchers.append(self._watch)
        self._records, self._store = RecordCache(JOB), Client(world, self)
        self._store.follow(JOB.prefix, self._hear_store)
        self.spawn(self._run())

    def _watch(self, kind, name, entry):
        if self.alive:
            self._watches[kind].send((kind, name, entry))

    def _hear_api(self, batch):
        for kind, name, entry in batch:
            if entry[0] > self._cache[kind].get(name, (0,))[0]:
                self._cache[kind][name] = entry
                self._changed.set()

    def _refresh(self, kind, name):
        self._hear_api([(kind, name, self._api.objects[kind][name])])

    def _hear_store(self, updates):
        for update in updates:
            self._records.apply(update)
        self._changed.set()

    async def _run(self):
        while not self.deposed:
            await self._changed
            await sleep(self.latency(PAUSE_SECONDS))
            if self.deposed:
                break
            try:
                delay = await self._reconcile()
            except StoreUnavailable:
                delay = AGAIN_SECONDS
            if delay is not None and not self.kernel.now < self._due <= self.kernel.now + delay:
                self._due = self.kernel.now + delay
                self.after(delay, self._changed.set)
        self.alive = False

    def _plan(self, heartbeats):
        self._changed.is_set = False
        version, job = self._cache["job"][JOB.name]
        job = dataclasses.replace(job, trial=self._trial)
        pods = [view for _, view in self._cache["pod"].values() if view]
        nodes = {}
        for pod in pods:
            # The operator asks the API server before it takes an unknown node for gone.
            if pod.node and pod.node not in self._cache["node"]:
                self._refresh("node", pod.node)
        for name, (_, view) in self._cache["node"].items():
            if view and name in heartbeats:
                nodes[name] = dataclasses.replace(view, heartbeat=heartbeats[name])
            elif view:
                nodes[name] = view
        token = f"{self.kernel.random.getrandbits(32):08x}"
        return version, job, plan(job, pods, nodes, self._records, self.kernel.time(), token)

    async def _reconcile(self):
        version, job, result = self._plan({})
        relayed = await self._relay(result)
        if suspects := result.suspect_nodes:
            heartbeats = {p.node.name: p.node.heartbeat for p in self._api.pods}
            await sleep(self.latency(API_SECONDS))
            version, job, result = self._plan({name: heartbeats[name] for name in suspects})
            await self._relay(result)
        if result.status is not job.status and result.status != job.status:
            await sleep(self.latency(API_SECONDS))
            written = self._api.write_status(version, result.status)
            self._cache["job"][JOB.name] = self._api.objects["job"][JOB.name]
            if not written:
                return 0.05
            if result.status.phase != job.status.phase:
                self._changed.set()
            await sleep(self.latency(API_SECONDS))
        for action in result.actions:
            if not await self._act(action, job, result.pod_spec or job.spec):
                return AGAIN_SECONDS
        return result.recheck_seconds if relayed else AGAIN_SECONDS

    async def _relay(self, result):
        try:
            return all([await self._commit(transaction) for transaction in result.relays])
        except StoreUnavailable:
            return False

    async def _act(self, action, job, pod_spec):
        if isinstance(action, Transaction):
            return await self._commit(action)
        await sleep(self.latency(API_SECONDS))
        if isinstance(action, CreatePod):
            self._refresh("pod", self._api.create_pod(action, pod_spec.revision))
        elif isinstance(action, TryEdit):
            image = job.spec.template["spec"]["containers"][0]["image"]
            refusal = "must not have leading or trailing whitespace" if image == TYPO else None
            self._trial = Trial(job.spec.revision, refusal, asked_for_images=not refusal)
            self._changed.set()
        elif not isinstance(action, EndTrial):
            assert isinstance(action, DeletePod), action
            self._api.pod(action.uid).delete(action.grace_seconds)
            self._refresh("pod", action.uid)
        return True

    async def _commit(self, transaction):
        """Also waits for the write to show."""
        raw = self._records.raw
        names = ((write.key.removeprefix(JOB.prefix), write) for write in transaction.writes)
        stale = {n: raw.get(n) for n, w in names if raw.get(n) != getattr(w, "value", None)}
        if not await transaction.commit(self._store):
            return False
        patience = self.kernel.now + ECHO_SECONDS
        while stale and self._records.connected and self.kernel.now < patience:
            if any(raw.get(name) != old for name, old in stale.items()):
                break
            await sleep(0.05)
        return True
