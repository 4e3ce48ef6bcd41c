"""Simulates the operator: the real `plan` and the real executor, on a simulated cluster."""

import dataclasses
import math

from laststep_operator import executor
from laststep_operator.plan.actions import CreatePod, DeletePod, EndTrial, LabelWorker, TryEdit
from laststep_operator.plan.objects import Trial
from laststep_operator.plan.planner import plan
from laststep_store.kv.interface import StoreUnavailable
from laststep_store.schema.record_cache import RecordCache
from tests.simulation.etcd import Client
from tests.simulation.kernel import Channel, Flag, Host, Process, sleep
from tests.simulation.scenario import JOB, TYPO

API_SECONDS = 0.03
WATCH_SECONDS = 0.2
PAUSE_SECONDS = 0.5
ECHO_SECONDS = 5.0


class Controller(Process, executor.Backend):
    """One operator process, with caches that lag behind the simulated API server and store."""

    def __init__(self, world, name):
        super().__init__(Host(world.kernel), name)
        self._world, self._api = world, world.api
        self.deposed = False
        """Whether another replica has the Lease. This one stops only after its reconcile."""
        self._trial = None
        self._job, self._version = None, 0
        """The job, and its resource version, from which the last plan was made."""
        self._changed, self._due = Flag(self.kernel), math.inf
        self._cache = {kind: dict(objects) for kind, objects in self._api.objects.items()}
        # Each kind has a watch of its own, so one may be far behind another.
        self._watches = {
            kind: Channel(self, WATCH_SECONDS, self._on_api_events) for kind in self._cache
        }
        self._api.watchers.append(self._watch)
        self._records, self._store = RecordCache(JOB), Client(world, self)
        self._store.follow(JOB.prefix, self._on_store_updates)
        self.spawn(self._run())

    def _watch(self, kind, name, entry):
        if self.alive:
            self._watches[kind].send((kind, name, entry))

    def _on_api_events(self, batch):
        for kind, name, entry in batch:
            if entry[0] > self._cache[kind].get(name, (0,))[0]:
                self._cache[kind][name] = entry
                self._changed.set()

    def _refresh(self, kind, name):
        self._on_api_events([(kind, name, self._api.objects[kind][name])])

    def _on_store_updates(self, updates):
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
                delay = (await executor.execute(self._plan({}), self)).requeue_after
            except StoreUnavailable:
                delay = executor.RETRY_SECONDS
            if delay is not None and not self.kernel.now < self._due <= self.kernel.now + delay:
                self._due = self.kernel.now + delay
                self.after(delay, self._changed.set)
        self.alive = False

    def _plan(self, heartbeats):
        self._changed.is_set = False
        self._version, job = self._cache["job"][JOB.name]
        job = self._job = dataclasses.replace(job, trial=self._trial)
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
        return plan(job, pods, nodes, self._records, self.kernel.time(), token)

    async def refine(self, plan):
        if not plan.suspect_nodes:
            return plan
        heartbeats = {p.node.name: p.node.heartbeat for p in self._api.pods}
        await sleep(self.latency(API_SECONDS))
        return self._plan({name: heartbeats[name] for name in plan.suspect_nodes})

    async def write_status(self, status):
        old = self._job.status
        if status is old or status == old:
            return
        await sleep(self.latency(API_SECONDS))
        written = self._api.write_status(self._version, status)
        self._cache["job"][JOB.name] = self._api.objects["job"][JOB.name]
        if not written:
            raise executor.StatusNotWritten
        if status.phase != old.phase:
            self._changed.set()
        await sleep(self.latency(API_SECONDS))

    def record_events(self, events):
        """Drops the events, which no checker reads."""

    async def apply(self, actions, pod_spec):
        for action in actions:
            await self._act(action, self._job, pod_spec or self._job.spec)
        return executor.Result()

    async def _act(self, action, job, pod_spec):
        await sleep(self.latency(API_SECONDS))
        if isinstance(action, CreatePod):
            self._refresh("pod", self._api.create_pod(action, pod_spec.revision))
        elif isinstance(action, LabelWorker):
            self._api.amend("pod", action.uid, worker=action.worker)
            self._refresh("pod", action.uid)
        elif isinstance(action, TryEdit):
            image = job.spec.template["spec"]["containers"][0]["image"]
            refusal = "must not have leading or trailing whitespace" if image == TYPO else None
            self._trial = Trial(job.spec.revision, refusal, asked_for_images=not refusal)
            self._changed.set()
        elif not isinstance(action, EndTrial):
            assert isinstance(action, DeletePod), action
            self._api.pod(action.uid).delete(action.grace_seconds)
            self._refresh("pod", action.uid)

    async def commit(self, transaction):
        """Commits a transaction, and waits until the watch of the store shows it."""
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
