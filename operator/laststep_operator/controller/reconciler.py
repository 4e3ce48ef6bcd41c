"""One pass over one job: gather what is known, plan, and carry the plan out."""

import asyncio
import dataclasses
import itertools
import re
import secrets
import time
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.controller.cache import nodes
from laststep_operator.controller.cache.informer_cache import CachedJob, InformerCache
from laststep_operator.controller.event_recorder import EventRecorder
from laststep_operator.controller.job_limit import JobLimit, JobLimitReached
from laststep_operator.controller.predicates import is_only_progress
from laststep_operator.controller.store.access import StoreAccess
from laststep_operator.controller.store.record_caches import RecordCaches
from laststep_operator.controller.token_bucket import TokenBucket
from laststep_operator.controller.workqueue import ReconcileContext
from laststep_operator.controller.writes import Writes
from laststep_operator.kube import edit_trials, gang_writes, network_policy
from laststep_operator.kube.client import Api, ApiError
from laststep_operator.kube.pod_builder import build_pod
from laststep_operator.plan.actions import (
    Action,
    CloseGroup,
    CreatePod,
    DeleteGroup,
    DeleteJob,
    DeletePod,
    DropPod,
    EndTrial,
    Plan,
    TryEdit,
)
from laststep_operator.plan.objects import JobView, Trial
from laststep_operator.plan.orphans import plan_orphans
from laststep_operator.plan.planner import plan
from laststep_operator.plan.status.invalid import plan_invalid
from laststep_operator.settings import Settings
from laststep_store import logs
from laststep_store.kv.etcd.gateway import Refused
from laststep_store.kv.interface import StoreUnavailable
from laststep_store.schema.keys import JobKey
from laststep_store.schema.record_cache import Transaction

AGAIN_SECONDS = 1.0
MAX_REFUSAL_SECONDS = 30.0
RETRIAL_SECONDS = 10.0
# However fast its workers report, one job gets only this much of the event loop.
CPU_SHARE = 0.2
CPU_BURST_SECONDS = 0.05
STATUS_PER_SECOND = 2
STATUS_BURST = 20
_BATCH = 16
# A tenant can write any name into the store, and only these may become part of a URL.
_JOB_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")


@dataclass
class _Memo:
    """What saves requests between passes. Losing it is harmless."""

    uid: str
    generation: int
    cpu: TokenBucket = field(default_factory=lambda: TokenBucket(CPU_SHARE, CPU_BURST_SECONDS))
    writes: TokenBucket = field(
        default_factory=lambda: TokenBucket(STATUS_PER_SECOND, STATUS_BURST)
    )
    seen: bool = False
    told: dict[str, None] = field(default_factory=dict)
    gone_nodes: set[str] = field(default_factory=set)
    refusal: str | None = None
    refusal_seconds: float = 0.0
    create_after: float = 0.0
    live_pods: int = 0
    trial: Trial | None = None
    try_after: float = 0.0


@dataclass(frozen=True)
class _Decision:
    known: CachedJob
    version: int
    job: JobView | None
    """`None` if there is no spec to go by."""
    plan: Plan


class Reconciler:
    def __init__(
        self,
        settings: Settings,
        api: Api,
        informer_cache: InformerCache,
        record_caches: RecordCaches,
        access: StoreAccess,
        events: EventRecorder,
    ) -> None:
        self._settings = settings
        self._api = api
        self._informer_cache = informer_cache
        self._record_caches = record_caches
        self._access = access
        self._events = events
        self._writes = Writes(api, informer_cache)
        self._room = JobLimit(
            informer_cache, settings.max_running_jobs, len(settings.namespaces) != 1
        )
        self._memos: dict[JobKey, _Memo] = {}

    async def reconcile(self, key: JobKey, turn: ReconcileContext) -> float | None:
        """Returns how soon to look again."""
        if not (decision := self._decide(key)):
            self._memos.pop(key, None)
            return await self._clean_up(key)
        logs.concerning(lambda: {"job": str(key), "attempt": decision.known.status.attempts})
        relayed = await self._relay(key, decision.plan)
        # The API server may take long over the rest, and a notice cannot wait for that.
        rest = asyncio.create_task(self._carry_out_and_pause(decision, turn))
        try:
            await self._relay_during(rest, key, turn)
        finally:
            rest.cancel()
        delay = rest.result()
        if decision.known.finished and not decision.plan.actions:
            self._memos.pop(key, None)
            self._record_caches.archive(key)
        return delay if relayed else _soonest(delay, AGAIN_SECONDS)

    def _decide(self, key: JobKey, heartbeats: Mapping[str, float] = {}) -> _Decision | None:
        entry = self._informer_cache.jobs.entry((key.namespace, key.name))
        if not entry or not (known := self._informer_cache.job(key)) or known.deleting:
            return None
        memo = self._memo(known)
        started, now = time.thread_time(), time.time()
        job, result = None, Plan(known.status)
        if known.spec and not (known.fault and known.status.attempts == 0):
            job = JobView(
                key,
                known.uid,
                known.generation,
                known.spec,
                known.status,
                memo.refusal,
                known.commands,
                created=known.created,
                trial=memo.trial,
                store_refusal=self._record_caches.stopped.get(key.namespace),
                refused_by_quota="quota" in (memo.refusal or "").lower(),
            )
            pods = self._informer_cache.pods_of(key)
            around = nodes.nodes_for(self._informer_cache, pods, memo.gone_nodes)
            for name in heartbeats.keys() & around.keys():
                around[name] = dataclasses.replace(around[name], heartbeat=heartbeats[name])
            result = plan(
                job, pods, around, self._record_caches.of(key), now, secrets.token_hex(16)
            )
        if known.fault:
            status = plan_invalid(result.status, known.generation, known.fault, now)
            result.status = _keep_transition_times(status, known.status)
        memo.cpu.spend(time.monotonic(), time.thread_time() - started)
        return _Decision(known, entry.version, job, result)

    def _memo(self, known: CachedJob) -> _Memo:
        memo = self._memos.get(known.key)
        if not memo or (memo.uid, memo.generation) != (known.uid, known.generation):
            memo = self._memos[known.key] = _Memo(known.uid, known.generation)
        return memo

    async def _relay(self, key: JobKey, result: Plan) -> bool:
        """Whether all relays are in the store."""
        relayed = True
        for transaction in result.relays:
            try:
                relayed &= await self._record_caches.commit(key, transaction)
            except StoreUnavailable:
                return False
        return relayed

    async def _relay_during(
        self, rest: asyncio.Task[float | None], key: JobKey, turn: ReconcileContext
    ) -> None:
        rest.add_done_callback(lambda _: turn.noticed.set())
        while not rest.done():
            await turn.noticed.wait()
            turn.noticed.clear()
            if not rest.done() and (decision := self._decide(key)):
                await self._relay(key, decision.plan)

    async def _carry_out_and_pause(
        self, decision: _Decision, turn: ReconcileContext
    ) -> float | None:
        delay = await self._carry_out(decision, turn)
        if pause := self._memo(decision.known).cpu.wait(time.monotonic()):
            await asyncio.sleep(pause)
        return delay and max(delay - pause, 0.0)

    async def _carry_out(self, first: _Decision, turn: ReconcileContext) -> float | None:
        if not (decision := await self._look_closer(first)):
            return 0.0
        known, result = decision.known, decision.plan
        memo = self._memo(known)
        delay = result.recheck_seconds
        calm = is_only_progress(known.status, result.status)
        if calm and not turn.may_write_progress:
            turn.progress_pending = result.status != known.status
        elif result.status != known.status:
            if not calm and result.status.phase == known.status.phase:
                if wait := memo.writes.wait(time.monotonic()):
                    return _soonest(delay, wait)
                memo.writes.spend(time.monotonic())
            if not await self._writes.status(known.key, decision.version, result.status):
                return 0.05
        turn.may_write_progress = False
        likely_repeats = calm and not result.relays and not memo.seen
        self._events.tell(known.key, known.uid, result.events, memo.told, likely_repeats)
        memo.seen = True
        if not any(isinstance(action, CreatePod) for action in result.actions) and memo.refusal:
            memo.refusal, memo.refusal_seconds, memo.create_after = None, 0.0, 0.0
            delay = 0.0
        if nodes.unknown_nodes(self._informer_cache, self._informer_cache.pods_of(known.key)) - (
            memo.gone_nodes
        ):
            delay = _soonest(delay, AGAIN_SECONDS)
        return _soonest(delay, await self._act(known.key, result.actions, decision))

    async def _look_closer(self, decision: _Decision) -> _Decision | None:
        """Plans again if the API server has to be asked about nodes."""
        key, memo = decision.known.key, self._memo(decision.known)
        unknown = nodes.unknown_nodes(self._informer_cache, self._informer_cache.pods_of(key))
        memo.gone_nodes &= unknown
        unknown -= memo.gone_nodes
        if not unknown and not decision.plan.suspect_nodes:
            return decision
        memo.gone_nodes |= await nodes.confirm_gone(self._api, self._informer_cache, unknown)
        closer = self._decide(
            key, await nodes.fetch_heartbeats(self._api, decision.plan.suspect_nodes)
        )
        if closer:
            await self._relay(key, closer.plan)
        return closer

    async def _clean_up(self, key: JobKey) -> float | None:
        def orphan_actions() -> Sequence[Action]:
            entry = self._informer_cache.jobs.entry((key.namespace, key.name))
            pods, records = self._informer_cache.pods_of(key), self._record_caches.of(key)
            # A job that cannot be read is left alone.
            deleting = entry and isinstance(entry.view, CachedJob) and entry.view.deleting
            if (entry and not deleting) or not (pods or records.raw):
                return []
            return plan_orphans(pods, records)

        if orphan_actions() and _JOB_NAME.fullmatch(key.name):
            # The watch of jobs may be behind those of pods and records.
            await self._writes.refresh_job(key)
        return await self._act(key, orphan_actions(), None)

    async def _act(
        self, key: JobKey, actions: Sequence[Action], decision: _Decision | None
    ) -> float | None:
        """In order. An action that fails does not hold up the others; a lost race does."""
        job = decision.job if decision else None
        delay = None
        failure: Exception | None = None
        for _, group in itertools.groupby(actions, type):
            alike = list(group)
            try:
                match alike[0]:
                    case Transaction():
                        for action in alike:
                            assert isinstance(action, Transaction)
                            if not await self._record_caches.commit(key, action):
                                return AGAIN_SECONDS
                    case DeletePod():
                        await _in_batches(
                            self._writes.delete_pod(key, action)
                            for action in alike
                            if isinstance(action, DeletePod)
                        )
                    case CreatePod() if job and decision:
                        creations = [action for action in alike if isinstance(action, CreatePod)]
                        source = dataclasses.replace(job, spec=decision.plan.pod_spec or job.spec)
                        memo = self._memo(decision.known)
                        delay = _soonest(delay, await self._create(source, memo, creations))
                    case TryEdit() as edit if job and decision:
                        memo = self._memo(decision.known)
                        delay = _soonest(delay, await self._try(job, memo, edit))
                    case EndTrial(name):
                        await edit_trials.end(self._api, key.namespace, name)
                    case CloseGroup() | DropPod() | DeleteGroup():
                        await gang_writes.carry_out(self._api, key.namespace, alike)
                    case DeleteJob() if job:
                        await self._writes.delete_job(key, job.uid)
            except (ApiError, StoreUnavailable) as error:
                failure = failure or error
        if failure:
            raise failure
        return delay

    async def _try(self, job: JobView, memo: _Memo, edit: TryEdit) -> float:
        """Repeats a trial that has failed too, because its cause may be mended outside the job."""
        if (wait := memo.try_after - time.monotonic()) > 0:
            return wait
        image, policy = self._settings.image, self._settings.image_pull_policy
        trial = await edit_trials.run(self._api, job, edit, image, policy)
        earlier, memo.trial = memo.trial, trial
        pulling = trial.pulling_since is not None and not trial.pull_errors
        pause = AGAIN_SECONDS if pulling else RETRIAL_SECONDS
        memo.try_after = time.monotonic() + pause
        return pause if trial == earlier else 0.0

    async def _create(
        self, job: JobView, memo: _Memo, actions: Sequence[CreatePod]
    ) -> float | None:
        live_pods = sum(not pod.finished for pod in self._informer_cache.pods_of(job.key))
        if live_pods < memo.live_pods:  # One that has ended may have been in the way.
            memo.refusal_seconds, memo.create_after = 0.0, 0.0
        memo.live_pods = live_pods
        if (wait := memo.create_after - time.monotonic()) > 0:
            return wait
        image, policy = self._settings.image, self._settings.image_pull_policy
        earlier_refusal = memo.refusal
        try:
            with self._room.for_job(job.key):
                await self._access.prepare(job.key.namespace)
                await network_policy.apply(
                    self._api,
                    self._settings.isolation,
                    job.key,
                    job.uid,
                    job.spec,
                    self._informer_cache.pods_of(job.key),
                )
                await gang_writes.prepare(self._api, job, actions[0])
                await _in_batches(
                    self._writes.create_pod(job.key, build_pod(job, action, image, policy))
                    for action in actions
                )
        except (ApiError, Refused, JobLimitReached) as error:
            if isinstance(error, ApiError) and error.is_transient:
                raise
            memo.refusal = str(error)
            memo.refusal_seconds = min(2 * memo.refusal_seconds or 1.0, MAX_REFUSAL_SECONDS)
            memo.create_after = time.monotonic() + memo.refusal_seconds
        else:
            memo.refusal, memo.refusal_seconds = None, 0.0
        # A new pod wakes the job by itself.
        return AGAIN_SECONDS if memo.refusal == earlier_refusal else 0.0


async def _in_batches(calls: Iterable[Awaitable[None]]) -> None:
    """Batches double from one, so that a refusal costs few requests. Raises the first error."""
    remaining, size = iter(calls), 1
    while batch := list(itertools.islice(remaining, size)):
        for outcome in await asyncio.gather(*batch, return_exceptions=True):
            if outcome:
                raise outcome
        size = min(2 * size, _BATCH)


def _soonest(*delays: float | None) -> float | None:
    return min((delay for delay in delays if delay is not None), default=None)


def _keep_transition_times(new: TrainingJobStatus, old: TrainingJobStatus) -> TrainingJobStatus:
    """Two planners have had their say. What one changed and the other changed back is no news."""
    times = {(each.type, each.status): each.last_transition_time for each in old.conditions}
    conditions = [
        each.model_copy(
            update={
                "last_transition_time": times.get(
                    (each.type, each.status), each.last_transition_time
                )
            }
        )
        for each in new.conditions
    ]
    return new.model_copy(update={"conditions": conditions})
