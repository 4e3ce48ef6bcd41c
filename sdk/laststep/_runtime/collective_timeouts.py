"""Turns off the timeouts of PyTorch's process groups while the training loop runs.

A rank may wait for the store, for storage or in a long `job.section`, while its peers wait for it
in a collective. NCCL would abort them after 10 minutes and gloo after 30, with their unsaved steps.
The sidecar's watchdog knows what each rank is waiting for, so it alone decides what is a hang.
"""

from __future__ import annotations

import logging
import weakref
from datetime import timedelta
from typing import Any

from laststep._runtime.peers import torch_distributed

log = logging.getLogger("laststep")

LIFTED = timedelta(days=20)
"""A timeout that never ends in practice, and whose milliseconds still fit the 32 bits of `poll`."""


class CollectiveTimeouts:
    """Turns off the timeouts of PyTorch's process groups, and remembers them to put them back."""

    def __init__(self) -> None:
        # Weak, since a group's connections close only when it is freed.
        self._own: weakref.WeakKeyDictionary[Any, list[timedelta]] = weakref.WeakKeyDictionary()
        """The timeouts that the script gave each group, with an entry for each backend."""
        self._store_timeout: timedelta | None = None

    def lift(self) -> None:
        """Turns off the timeout of every existing process group, and of their key-value store."""
        if not (distributed := torch_distributed()):
            return
        try:
            for group in list(distributed.distributed_c10d._world.pg_map):
                if group not in self._own:
                    self._own[group] = [each.options._timeout for each in _backends(group)]
                    for backend in _backends(group):
                        backend._set_default_timeout(LIFTED)
            # NCCL connects a group at its first collective, and waits for the peers in the store.
            store = _store(distributed)
            if store.timeout != LIFTED:
                self._store_timeout = store.timeout
                store.set_timeout(LIFTED)
        except Exception as error:  # PyTorch promises little of this, and training matters more
            log.warning("This PyTorch keeps its own timeouts for collectives: %s", error)

    def restore(self) -> None:
        """Puts the script's timeouts back, since the watchdog does not time code after the loop."""
        while self._own:
            group, timeouts = self._own.popitem()
            for backend, timeout in zip(_backends(group), timeouts, strict=True):
                backend._set_default_timeout(timeout)
        if self._store_timeout and (distributed := torch_distributed()):
            _store(distributed).set_timeout(self._store_timeout)
        self._store_timeout = None


def _store(distributed: Any) -> Any:
    """Returns the key-value store that all process groups share, each under a prefix."""
    store = distributed.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _backends(group: Any) -> list[Any]:
    """Returns the process group's backends that have a timeout, as gloo and NCCL do."""
    backends = [group._get_backend(device) for device in group._device_types]
    return [each for each in backends if hasattr(each, "_set_default_timeout")]
