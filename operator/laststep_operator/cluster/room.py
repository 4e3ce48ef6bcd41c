"""Holds the operator to its limit of running jobs."""

import contextlib
from collections.abc import Iterator

from laststep_operator.cluster.inventory import Inventory
from laststep_store.keys import JobKey


class NoRoom(Exception):
    pass


class Room:
    def __init__(self, inventory: Inventory, most: int) -> None:
        self._inventory = inventory
        self._most = most
        # Their first pod is on its way, so the inventory does not count them yet.
        self._entering: set[JobKey] = set()

    @contextlib.contextmanager
    def for_job(self, key: JobKey) -> Iterator[None]:
        """Around the creation of pods. Raises `NoRoom`, but never for a job that is in already."""
        inside = self._inventory.active_jobs
        if key not in inside and len(inside) + len(self._entering - inside) >= self._most:
            raise NoRoom(
                f"the operator has reached its limit of running jobs ({self._most}, "
                "operator.maxRunningJobs); this one starts when another has ended"
            )
        self._entering.add(key)
        try:
            yield
        finally:
            self._entering.discard(key)
