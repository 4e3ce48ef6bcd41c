"""Keeps any one namespace from filling the store.

A namespace that exceeds its share is stopped: it loses its etcd user for a while. To its jobs that
is an outage of the store, during which they train on. The other namespaces are not affected.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import NoReturn

from laststep_operator.controller.store.access import StoreAccess
from laststep_operator.controller.store.record_caches import RecordCaches
from laststep_store.kv.etcd import quota
from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.etcd.usage import Share
from laststep_store.kv.interface import StoreUnavailable
from laststep_store.schema import keys
from laststep_store.schema.keys import JobKey

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
MIN_STOP_SECONDS = 60.0
LEASE_CHECK_SECONDS = 10.0
# How long a write takes up space: the operator compacts the bundled etcd whenever that is needed,
# and any other keeps one to two minutes of history if it is set up as the manual says.
BUNDLED_WINDOW_SECONDS = 10.0
EXTERNAL_WINDOW_SECONDS = 120.0
# Compaction spares this much history, which a paged read or a starting watch may still need.
KEPT_HISTORY_SECONDS = 3.0


@dataclass(frozen=True)
class _RevisionSample:
    """The revision that the store had reached at a monotonic time."""

    time: float
    revision: int


def excess(namespace: str, stored: int, written: int, share: Share) -> str | None:
    """Returns a message for users if a namespace is over its share of the store, or else `None`.

    `stored` is how many bytes it holds in etcd, and `written` is how many it has recently written.
    """
    if stored > share.stored_bytes:
        return (
            f"the namespace {namespace} holds more than its share of the store "
            f"({_size(share.stored_bytes)}), and has no access to it until that changes. "
            "Delete TrainingJobs that it no longer needs, or raise the store's quota"
        )
    if written > share.written_bytes:
        return (
            f"the namespace {namespace} wrote more than its share of the store "
            f"({_size(share.written_bytes)} in {share.window_seconds:g} s), and has no access to "
            "it for a minute or two. Stop what writes so much, or raise the store's quota"
        )
    return None


class ShareEnforcer:
    """Takes etcd access away from a namespace for a while when it stores or writes too much.

    If the etcd is the one that the Helm chart installs, it also compacts that etcd's history.
    """

    def __init__(
        self,
        store: EtcdStore,
        record_caches: RecordCaches,
        access: StoreAccess,
        jobs: Callable[[], Collection[JobKey]],
        quota_bytes: int,
        manages_store: bool,
    ) -> None:
        """Creates the enforcer. `jobs` returns the keys of all TrainingJobs, even finished ones."""
        self._store = store
        self._record_caches = record_caches
        self._usage = record_caches.usage
        self._access = access
        self._jobs = jobs
        self._manages_store = manages_store
        window = BUNDLED_WINDOW_SECONDS if manages_store else EXTERNAL_WINDOW_SECONDS
        self._share = Share.of_quota(quota_bytes, window)
        self._epoch = 0
        # The samples that the watch has yet to reach, and the recent ones that it has passed.
        self._ahead: deque[_RevisionSample] = deque()
        self._passed: deque[_RevisionSample] = deque()
        self._stopped_at: dict[str, float] = {}
        self._written_at_compaction = 0
        self._unused_leases: set[str] = set()

    async def run(self) -> None:
        """Enforces each namespace's share of the store and frees space, until it is cancelled."""
        # These are separate tasks, because compaction is slow and stopping a namespace cannot wait.
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._repeat(self._enforce, CHECK_SECONDS))
            tasks.create_task(self._repeat(self._delete_orphaned_keys, CHECK_SECONDS))
            if self._manages_store:
                tasks.create_task(self._repeat(self._sample_revision, CHECK_SECONDS))
                tasks.create_task(self._repeat(self._compact, CHECK_SECONDS))
                tasks.create_task(self._repeat(self._revoke_unused_leases, LEASE_CHECK_SECONDS))

    async def _repeat(self, work: Callable[[], Awaitable[None]], seconds: float) -> NoReturn:
        while True:
            if self._record_caches.connected:
                # The watch and `StoreAccess` log what is wrong with the store.
                with contextlib.suppress(StoreUnavailable):
                    await work()
            await asyncio.sleep(seconds)

    async def _enforce(self) -> None:
        """Locks out each namespace that is over its share, and lets in those that no longer are."""
        written = self._recent_writes()
        now, stored = time.monotonic(), self._usage.stored
        for namespace in {*stored, *written, *self._stopped_at}:
            # On a shared etcd, the other namespaces are another operator's.
            if not (self._manages_store or self._record_caches.serves(namespace)):
                continue
            if why := excess(namespace, stored[namespace], written[namespace], self._share):
                self._stop(namespace, why, now)
            elif (
                namespace in self._stopped_at
                and now - self._stopped_at[namespace] >= MIN_STOP_SECONDS
            ):
                await self._access.restore(namespace)
                del self._stopped_at[namespace]
                log.info("the namespace %s is within its share of the store again", namespace)
        for namespace in self._stopped_at:
            await self._access.revoke(namespace)

    def _stop(self, namespace: str, why: str, now: float) -> None:
        """Marks a namespace as locked out of the store, and logs the reason `why`.

        The name of the namespace's job with the largest records is added to the reason.
        """
        self._stopped_at.setdefault(namespace, now)
        if self._record_caches.stopped.get(namespace, "").startswith(why):
            return
        by_job: Counter[JobKey | None] = Counter()
        for key, size in self._usage.sizes(namespace).items():
            by_job[keys.job_of(key)] += size
        largest = next((job for job, _ in by_job.most_common(2) if job), None)
        if largest and largest in self._jobs():
            why += f". The job with the largest records is {largest.name}"
        log.warning("%s", why, extra={"namespace": namespace})
        self._record_caches.stop(namespace, why)

    def _recent_writes(self) -> Counter[str]:
        """Returns how many bytes each namespace has written to etcd in the last `window_seconds`.

        The watch may deliver a burst of writes late and spread out. So with the etcd that the Helm
        chart installs, a write is timed by when etcd reached its revision, and not by its arrival.
        """
        window = self._share.window_seconds
        if not self._manages_store:
            # Other clients raise an external etcd's revision too, which the watch never sees.
            return self._usage.advance(time.monotonic(), window)
        if self._epoch != self._record_caches.epoch:
            self._epoch = self._record_caches.epoch
            self._ahead.clear()
            self._passed.clear()
        while self._ahead and self._ahead[0].revision <= self._usage.revision:
            self._passed.append(self._ahead.popleft())
        while self._passed and self._passed[0].time < self._passed[-1].time - window:
            self._passed.popleft()
        return self._usage.advance(self._passed[-1].time, window) if self._passed else Counter()

    async def _sample_revision(self) -> None:
        revision = await quota.current_revision(self._store.gateway)
        self._ahead.append(_RevisionSample(time.monotonic(), revision))

    async def _delete_orphaned_keys(self) -> None:
        """Deletes the keys that belong to no job, in each namespace that holds too much."""
        for namespace in list(self._stopped_at):
            if self._usage.stored[namespace] > self._share.stored_bytes:
                await quota.delete_all_but(
                    self._store.gateway,
                    keys.namespace_prefix(namespace),
                    [job.prefix for job in self._jobs() if job.namespace == namespace],
                    self._usage.sizes(namespace),
                )
                # Each sweep goes through all of the namespace's keys, so it is not repeated soon.
                await asyncio.sleep(5 * CHECK_SECONDS)

    async def _compact(self) -> None:
        """Discards etcd's old revisions, if enough has been written since the last compaction.

        The threshold is a quarter of the bytes that one namespace may write in one time window.
        """
        written = self._usage.total_written
        if written - self._written_at_compaction < self._share.written_bytes / 4:
            return
        old = [
            sample
            for sample in self._passed
            if sample.time < time.monotonic() - KEPT_HISTORY_SECONDS
        ]
        if old and self._epoch == self._record_caches.epoch:
            await quota.compact(self._store.gateway, old[-1].revision)
            self._written_at_compaction = written

    async def _revoke_unused_leases(self) -> None:
        """Revokes the leases that hold no key, which cannot be counted in any namespace's share."""
        unused = await quota.unused_leases(self._store, tolerated=self._usage.key_count)
        # A sidecar's lease holds no key for a moment, so a lease must be found unused twice.
        stale, self._unused_leases = unused & self._unused_leases, unused
        if stale:
            log.warning("revoking %d leases of the store that hold no key", len(stale))
            await quota.revoke_leases(self._store.gateway, stale)


def _size(count: int) -> str:
    return f"{count / 2**20:.4g} MiB"
