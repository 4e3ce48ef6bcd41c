"""Runs inside a tracked DataLoader's worker processes, to report and restore their generators.

PyTorch's own worker loop runs unchanged, with its two queues wrapped. With every result, a
DataLoader worker sends the states of its random number generators. They travel with the task's
number rather than with the batch, so that `collate_fn` and `pin_memory` never see them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from laststep.torch._sources.dataset_state import stream_parts
from laststep.torch._sources.held_generators import HeldGenerators

WorkerState = dict[str, Any]


@dataclass(frozen=True)
class TaskResult:
    """The number of a loaded batch, with the id and random states of its DataLoader worker."""

    task: Any
    worker: int
    state: WorkerState


@dataclass(frozen=True)
class Restore:
    """A message that has a running DataLoader worker restore its random states and counters."""

    state: WorkerState


class Context:
    """Wraps a DataLoader's multiprocessing context, to make its worker processes resumable.

    Each worker starts from `seed` and from its entry in `states`, where those are not `None`. It
    sends its random states back with every batch.
    """

    def __init__(self, inner: Any, seed: int | None, states: list[WorkerState | None]) -> None:
        self._inner = inner or torch.multiprocessing
        self._seed, self._states = seed, states

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        """Returns a DataLoader worker process that starts from any saved seed and random states.

        PyTorch calls this as it would `multiprocessing.Process`, with its worker loop as `target`.
        """
        arguments = dict(inspect.signature(target).bind(*args).arguments)
        if self._seed is not None:
            arguments["base_seed"] = self._seed
        state = self._states[arguments["worker_id"]]
        return self._inner.Process(target=_work, args=(target, arguments, state))


def _work(loop: Callable[..., None], arguments: dict[str, Any], state: WorkerState | None) -> None:
    """Runs PyTorch's worker loop with its queues and its `worker_init_fn` wrapped."""
    worker = _Worker(arguments, state)
    loop(**arguments | {"index_queue": worker, "data_queue": worker, "init_fn": worker.start})


class _Worker:
    """Saves and restores a DataLoader worker's random states, from inside that worker's process.

    PyTorch's worker loop is given this object as its request queue and its result queue, and
    `start` as its `worker_init_fn`.
    """

    def __init__(self, arguments: dict[str, Any], state: WorkerState | None) -> None:
        self._tasks, self._results = arguments["index_queue"], arguments["data_queue"]
        self._dataset, self._number = arguments["dataset"], arguments["worker_id"]
        self._init, self._first_state = arguments["init_fn"], state
        roots = {"dataset": self._dataset, "collate_fn": arguments["collate_fn"]}
        self._generators = HeldGenerators(roots, with_globals=True)
        is_stream = isinstance(self._dataset, IterableDataset)
        self._streams = stream_parts(self._dataset) if is_stream else {}
        self._first_counters = self._counters()
        self._searched = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def start(self, number: int) -> None:
        """Calls the script's `worker_init_fn`, and restores the DataLoader worker's saved state.

        `number` is the worker's id. The state, if there is one, has its random states and counters.
        """
        if self._init is not None:
            self._init(number)
        self._first_counters = self._counters()
        if self._first_state is not None:
            self._restore(self._first_state)

    def get(self, timeout: float) -> Any:
        """Returns the next request from the main process to PyTorch's worker loop.

        `Restore` messages in the queue are laststep's own, so they are applied here and not
        returned.
        """
        while isinstance(task := self._tasks.get(timeout=timeout), Restore):
            self._restore(task.state)
        return task

    def put(self, result: tuple[Any, Any]) -> None:
        """Sends a loaded batch to the main process, with this DataLoader worker's random states.

        `result` is PyTorch's pair of the batch's number and the batch. An `IterableDataset`'s
        changed integer attributes are sent too.
        """
        if not self._searched:
            self._generators.search()
            self._searched = True
        counters = dict(self._counters().items() - self._first_counters.items())
        state = {"generators": self._generators.capture(), "counters": counters}
        self._results.put((TaskResult(result[0], self._number, state), result[1]))

    def _counters(self) -> dict[str, int]:
        """Returns the integer attributes of an `IterableDataset`, such as a count of its epochs."""
        return {
            f"{path}/{name}" if path else name: value
            for path, part in self._streams.items()
            for name, value in getattr(part, "__dict__", {}).items()
            if type(value) is int
        }

    def _restore(self, state: WorkerState) -> None:
        self._generators.restore(state["generators"])
        for key, value in (self._first_counters | state["counters"]).items():
            path, _, name = key.rpartition("/")
            if path in self._streams:
                vars(self._streams[path])[name] = value
