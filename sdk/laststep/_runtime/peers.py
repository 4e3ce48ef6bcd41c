"""Lets ranks exchange small values through the key-value store that their framework already has.

An exchange is not a collective, so it works beside a process group in any state and cannot disturb
that group.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from typing import Any

VOTE_SECONDS = 30.0
"""How long `Peers.vote` waits for all ranks to vote."""
_POLL_SECONDS = 0.005
_JAX_TIMEOUT_MILLISECONDS = 30 * 60 * 1000


def torch_distributed() -> Any:
    """Returns the module `torch.distributed` if a process group is initialized, or else `None`."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def jax_cluster() -> Any:
    """Returns JAX's distributed state if the script has initialised it, and otherwise `None`."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return state if state and state.client is not None else None


def rank_and_world_size() -> tuple[int, int] | None:
    """Returns this process's rank and the world size from PyTorch or JAX, or else `None`."""
    # Launchers other than torchrun set no environment variables for these.
    if distributed := torch_distributed():
        return distributed.get_rank(), distributed.get_world_size()
    if cluster := jax_cluster():
        return cluster.process_id, cluster.num_processes
    return None


class Peers:
    """A channel between the ranks of one job, through their framework's key-value store.

    Values must be fit for JSON. All ranks must call `broadcast`, `gather` and `is_any` in the same
    order.
    """

    def __init__(self, store: Any, name: str, rank: int, world_size: int) -> None:
        self._store, self._prefix = store, f"laststep/{name}/"
        self.rank, self.world_size = rank, world_size
        self._exchanges = 0
        self._last_answer: str | None = None
        """The key that holds the result of the last call of `is_any`."""

    @classmethod
    def of_process_group(cls, name: str) -> Peers | None:
        """Returns a `Peers` on the key-value store of PyTorch's process group, or `None`."""
        if not (distributed := torch_distributed()):
            return None
        store = distributed.distributed_c10d._get_default_store()
        return cls(store, name, distributed.get_rank(), distributed.get_world_size())

    @classmethod
    def find(cls, name: str, rank: int, world_size: int) -> Peers | None:
        """Returns a `Peers` on PyTorch's, JAX's or torchrun's key-value store, or else `None`."""
        if peers := cls.of_process_group(name):
            return peers
        if cluster := jax_cluster():
            return cls(_JaxStore(cluster.client), name, cluster.process_id, cluster.num_processes)
        distributed, variables = sys.modules.get("torch.distributed"), os.environ
        if distributed and variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            store = distributed.TCPStore(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]))
            return cls(store, name, rank, world_size)
        return None

    def put(self, key: str, value: Any) -> None:
        """Stores `value` under `key`, for any rank to read."""
        self._store.set(self._prefix + key, json.dumps(value))

    def peek(self, key: str) -> Any:
        """Returns the value under `key` without waiting, or `None` if there is none yet."""
        return self._wait_for(key) if self._store.check([self._prefix + key]) else None

    def delete(self, key: str) -> None:
        """Deletes the value under `key`."""
        self._store.delete_key(self._prefix + key)

    def propose(self, key: str, value: Any) -> Any:
        """Returns the first value that any rank has proposed under `key`."""
        return json.loads(self._store.compare_set(self._prefix + key, "", json.dumps(value)))

    def gather(self, value: Any) -> list[Any]:
        """Collects a value from every rank. Rank 0 gets the list, and the others an empty list."""
        self._exchanges += 1
        if self.rank:
            self.put(f"{self._exchanges}/{self.rank}", value)
            return []
        keys = [f"{self._exchanges}/{rank}" for rank in range(1, self.world_size)]
        values = [value, *map(self._wait_for, keys)]
        for key in keys:
            self.delete(key)
        return values

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value on every rank."""
        self._exchanges += 1
        key = str(self._exchanges)
        if self.rank == 0:
            self.put(key, value)
        value = self._wait_for(key)
        self.gather(None)  # rank 0 may be the store's host, and must not exit before all have read
        if self.rank == 0:
            self.delete(key)
        return value

    def is_any(self, yes: bool) -> bool:
        """Waits for all ranks to call this, and returns whether `yes` is true on any of them.

        It takes each rank two requests at any world size, and leaves no more keys with each call.
        It needs PyTorch's store, whose host must go on running.
        """
        self._exchanges += 1
        count, answer = f"{self._exchanges}/count", f"{self._exchanges}/any"
        # One counter holds both numbers, so that the last rank to arrive has seen every yes.
        base = self.world_size + 1
        yeses, arrived = divmod(self._store.add(self._prefix + count, yes * base + 1), base)
        if arrived == self.world_size:
            self.put(answer, yeses > 0)
            self.delete(count)
            if self._last_answer:  # every rank has read it, or it would not have arrived here
                self.delete(self._last_answer)
        self._last_answer = answer
        return bool(self._wait_for(answer))

    def vote(self, key: str, yes: bool) -> bool:
        """Collects a yes or a no from every rank, and returns whether any of them said yes.

        All ranks call it with the same `key`, and get the same result. That is `False` if some rank
        has not answered within `VOTE_SECONDS`.
        """
        self._store.add(f"{self._prefix}{key}/yes", int(yes))
        if self._store.add(f"{self._prefix}{key}/votes", 1) == self.world_size:
            return bool(self.propose(key, self._store.add(f"{self._prefix}{key}/yes", 0) > 0))
        deadline = time.monotonic() + VOTE_SECONDS
        while self.peek(key) is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return bool(self.propose(key, False))

    def _wait_for(self, key: str) -> Any:
        return json.loads(self._store.get(self._prefix + key))


class _JaxStore:
    """Gives JAX's coordination service the methods of a `torch.distributed.Store`."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def set(self, key: str, value: str) -> None:
        """Stores `value` in JAX's key-value store. Raises `RuntimeError` if `key` is taken."""
        self._client.key_value_set(key, value)

    def get(self, key: str) -> Any:
        """Waits for the key to have a value, and returns that value."""
        return self._client.blocking_key_value_get(key, _JAX_TIMEOUT_MILLISECONDS)

    def check(self, keys: list[str]) -> bool:
        """Returns whether all of these keys have values."""
        try:
            for key in keys:
                self._client.key_value_try_get(key)
        except RuntimeError:
            return False
        return True

    def compare_set(self, key: str, expected: str, value: str) -> Any:
        """Stores a value unless the key has one, and returns the key's value."""
        with contextlib.suppress(RuntimeError):  # a key is set only once
            self.set(key, value)
        return self.get(key)

    def delete_key(self, key: str) -> None:
        """Deletes the key and its value."""
        self._client.key_value_delete(key)
