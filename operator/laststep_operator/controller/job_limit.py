"""Holds the operator to its limit of running jobs, and each namespace to its share of that."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping

from laststep_operator.controller.cache.informer_cache import InformerCache
from laststep_store.schema.keys import JobKey


class JobLimitReached(Exception):
    pass


def share(places: int) -> int:
    """Returns how many of these places one namespace may take: four fifths, and at least one."""
    return (4 * places + 1) // 5


def refusal(running: Mapping[str, int], namespace: str, most: int, shared: bool) -> str | None:
    """Returns why the namespace may start no further job, given each namespace's running jobs."""
    own = running.get(namespace, 0)
    # A tenant can forge pods and so pass its share, but that takes no more from the others.
    others = sum(min(count, share(most)) for name, count in running.items() if name != namespace)
    if own + others >= most:
        limit = f"the operator has reached its limit of running jobs ({most}, "
    elif shared and own >= share(most - others):
        limit = f"the namespace {namespace} has used its share of the running jobs (of {most}, "
    else:
        return None
    return f"{limit}operator.maxRunningJobs); this one starts when another has ended"


class JobLimit:
    def __init__(self, informer_cache: InformerCache, most: int, shared: bool = True) -> None:
        """`shared` is false for an operator that serves one namespace, which may take it all."""
        self._informer_cache = informer_cache
        self._most = most
        self._shared = shared
        # Their first pod is on its way, so the inventory does not count them yet.
        self._entering: set[JobKey] = set()

    @contextlib.contextmanager
    def for_job(self, key: JobKey) -> Iterator[None]:
        """Wraps the creation of pods. Raises `JobLimitReached`, unless the job is counted."""
        inside = self._informer_cache.admitted_jobs
        if key not in inside:
            running = Counter(each.namespace for each in self._entering - inside)
            running.update(self._informer_cache.admitted_by_namespace)
            if why := refusal(running, key.namespace, self._most, self._shared):
                raise JobLimitReached(why)
        self._entering.add(key)
        try:
            yield
        finally:
            self._entering.discard(key)
