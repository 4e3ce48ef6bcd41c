"""Enforces the operator's limit of running jobs, and each namespace's share of that limit."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping

from laststep_operator.controller.cache.informer_cache import InformerCache
from laststep_store.schema.keys import JobKey


class JobLimitReached(Exception):
    """A job may not start yet, because of the limit of running jobs."""


def share(slots: int) -> int:
    """Returns how many jobs one namespace may run when there is room for `slots` jobs in all.

    That is about four fifths of them, so that other namespaces can still start jobs.
    """
    return (4 * slots + 1) // 5


def refusal(running: Mapping[str, int], namespace: str, limit: int, shared: bool) -> str | None:
    """Returns a message on why a namespace may not start another job, or `None` if it may.

    `running` counts the running jobs by namespace, and `limit` is the most that the operator allows
    in all. If `shared` is true, a single namespace may use only a part of that limit.
    """
    own = running.get(namespace, 0)
    # A tenant can forge pods and so exceed its share, but that takes no more from the others.
    others = sum(min(count, share(limit)) for name, count in running.items() if name != namespace)
    if own + others >= limit:
        cause = f"the operator has reached its limit of running jobs ({limit}, "
    elif shared and own >= share(limit - others):
        cause = f"the namespace {namespace} has used its share of the running jobs (of {limit}, "
    else:
        return None
    return f"{cause}operator.maxRunningJobs); this one starts when another has ended"


class JobLimit:
    """Keeps a job from creating its first pods while `maxRunningJobs` jobs are already running."""

    def __init__(self, informer_cache: InformerCache, limit: int, shared: bool = True) -> None:
        """Sets the limit. If `shared` is false, a single namespace may use all of it."""
        self._informer_cache = informer_cache
        self._limit = limit
        self._shared = shared
        # The first pod is being created, so the informer cache does not count these jobs yet.
        self._starting: set[JobKey] = set()

    @contextlib.contextmanager
    def for_job(self, key: JobKey) -> Iterator[None]:
        """Counts a job towards the limit of running jobs while its pods are created.

        Raises `JobLimitReached` if the job is not counted yet and the limit leaves no room for it.
        """
        admitted = self._informer_cache.admitted_jobs
        if key not in admitted:
            running = Counter(each.namespace for each in self._starting - admitted)
            running.update(self._informer_cache.admitted_by_namespace)
            if why := refusal(running, key.namespace, self._limit, self._shared):
                raise JobLimitReached(why)
        self._starting.add(key)
        try:
            yield
        finally:
            self._starting.discard(key)
