"""One operator process. Every replica watches, so that a standby can act as soon as it wins."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
from typing import NoReturn

from kubernetes.aio.client.configuration import Configuration

from laststep_operator.controller import policy_sync
from laststep_operator.controller.cache import api_restore
from laststep_operator.controller.cache.informer_cache import ArchivedJob, InformerCache
from laststep_operator.controller.cache.watches import Watches
from laststep_operator.controller.event_recorder import EventRecorder
from laststep_operator.controller.leader_election import LeaderElection
from laststep_operator.controller.reconciler import Reconciler
from laststep_operator.controller.store.access import StoreAccess
from laststep_operator.controller.store.record_caches import RecordCaches
from laststep_operator.controller.store.shares import ShareEnforcer
from laststep_operator.controller.workqueue import Lane, WorkQueue
from laststep_operator.kube.client import Api, load_configuration
from laststep_operator.metrics.figures import JobFigures
from laststep_operator.metrics.server import OperatorState, serve
from laststep_operator.settings import Settings
from laststep_store.kv.etcd.client import EtcdStore

log = logging.getLogger(__name__)

# Under load, Python's default of 10 makes a full collection every few seconds, for little garbage.
_YOUNG_COLLECTIONS_PER_FULL_ONE = 200


async def run(settings: Settings) -> None:
    """Until SIGTERM or SIGINT. Raises `LeadershipLost` in a group, as it does any failure."""
    configuration = await load_configuration(settings.kubeconfig)
    async with (
        Api(configuration) as api,
        Api(configuration, connections=1) as election_api,
        EtcdStore(settings.store) as store,
    ):
        election = LeaderElection(election_api, settings.namespace, settings.identity)
        await _Replica(settings, configuration, api, store, election).run()


class _Replica:
    def __init__(
        self,
        settings: Settings,
        configuration: Configuration,
        api: Api,
        store: EtcdStore,
        election: LeaderElection,
    ) -> None:
        self._settings = settings
        self._api = api
        self._election = election
        self._acting = False
        self._queue: WorkQueue = WorkQueue(lambda key: self._informer_cache.default_lane(key))
        self._informer_cache = InformerCache(settings.notices, self._queue.wake)
        self._watches = Watches(configuration, api, self._informer_cache, settings.namespaces)
        self._sweep_due = asyncio.Event()
        self._record_caches = RecordCaches(
            store, self._queue.wake, self._sweep_due.set, settings.namespaces
        )
        self._access = StoreAccess(api, store.gateway, self._record_caches, settings.manages_store)
        self._shares = ShareEnforcer(
            store,
            self._record_caches,
            self._access,
            lambda: {job.key for job in self._informer_cache.jobs},
            settings.store_quota_bytes,
            settings.manages_store,
        )
        self._events = EventRecorder(api)
        self._reconciler = Reconciler(
            settings, api, self._informer_cache, self._record_caches, self._access, self._events
        )

    async def run(self) -> None:
        address, port = self._settings.metrics_address, self._settings.metrics_port
        async with asyncio.TaskGroup() as tasks:
            leading = tasks.create_task(self._lead())
            others = [
                tasks.create_task(serve(address, port, self._read, self._watches.stale)),
                tasks.create_task(self._record_caches.run()),
                tasks.create_task(self._watches.run()),
                tasks.create_task(api_restore.watch(self._api)),
            ]
            await self._watches.started.wait()
            stop = asyncio.Event()
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            await stop.wait()
            leading.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await leading
            await self._election.release()
            for task in others:
                task.cancel()

    async def _lead(self) -> None:
        # A full collection stops the loop for as long as it takes to visit every object. Frozen
        # ones are not visited, and are still freed with their last reference.
        gc.freeze()
        gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL_ONE)
        await self._watches.filled()
        await self._record_caches.tried.wait()
        gc.collect()
        gc.freeze()
        await self._election.win()
        log.info("%s is the acting replica", self._settings.identity)
        self._acting = True
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._election.hold())
                tasks.create_task(self._events.run())
                tasks.create_task(self._access.run(self._namespaces))
                tasks.create_task(self._queue.run(self._reconciler.reconcile))
                tasks.create_task(self._sweep())
                tasks.create_task(self._shares.run())
                tasks.create_task(
                    policy_sync.keep_current(
                        self._api, self._settings.isolation, self._informer_cache
                    )
                )
        finally:
            self._acting = False

    def _namespaces(self) -> set[str]:
        return {
            job.key.namespace
            for job in self._informer_cache.current_jobs()
            if not job.finished or job.key in self._informer_cache.active_jobs
        }

    async def _sweep(self) -> NoReturn:
        """Plans every job: at first, and whenever the store has gone or come back."""
        informer_cache, is_archived = self._informer_cache, self._record_caches.is_archived
        while True:
            self._sweep_due.clear()
            for key in informer_cache.noticed_jobs():
                self._queue.wake(key, Lane.NOTICE)
            await asyncio.sleep(0)
            for job in sorted(informer_cache.current_jobs(), key=lambda job: not job.running):
                if not job.finished:
                    self._queue.wake(job.key, Lane.WAITING)
            await asyncio.sleep(0)
            for key in informer_cache.job_keys() | self._record_caches.job_keys():
                view = informer_cache.jobs.get((key.namespace, key.name))
                if not isinstance(view, ArchivedJob):
                    if view is None or view.finished:
                        self._queue.wake(key, Lane.WAITING)
                elif view.expires or key in informer_cache.active_jobs or not is_archived(key):
                    self._queue.wake(key, Lane.IDLE)
                await asyncio.sleep(0)
            await self._sweep_due.wait()

    def _read(self) -> OperatorState:
        jobs = self._informer_cache.current_jobs() if self._acting else ()
        now = time.time()
        figures = (
            JobFigures.gather(
                job.key, job.uid, job.spec, job.status, self._record_caches.of(job.key), now
            )
            for job in jobs
        )
        return OperatorState(
            self._acting, self._record_caches.connected, figures, self._record_caches.stopped
        )
