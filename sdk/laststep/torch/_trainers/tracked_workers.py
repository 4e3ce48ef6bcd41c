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

from laststep.torch._sources.held_generators import HeldGenerators

WorkerState = dict[str, Any]


@dataclass(frozen=True)
class TaskResult:
    """A task's number, with the state of the DataLoader worker that has just finished that task."""

    task: Any
    worker: int
    state: WorkerState


@dataclass(frozen=True)
class Restore:
    """A message that makes a running DataLoader worker restore a saved state."""

    state: WorkerState


class Context:
    """A multiprocessing context that starts DataLoader workers which report their states."""

    def __init__(self, inner: Any, seed: int | None, states: list[WorkerState | None]) -> None:
        self._inner = inner or torch.multiprocessing
        self._seed, self._states = seed, states

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def Process(self, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        """Returns a process that runs PyTorch's worker loop from the saved seed and state."""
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
    """Stands in for both queues of a DataLoader worker, and for its `worker_init_fn`."""

    def __init__(self, arguments: dict[str, Any], state: WorkerState | None) -> None:
        self._tasks, self._results = arguments["index_queue"], arguments["data_queue"]
        self._dataset, self._number = arguments["dataset"], arguments["worker_id"]
        self._init, self._first_state = arguments["init_fn"], state
        roots = {"dataset": self._dataset, "collate_fn": arguments["collate_fn"]}
        self._generators = HeldGenerators(roots, with_globals=True)
        self._first_counters = self._counters()
        self._searched = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def start(self, number: int) -> None:
        """Calls the script's `worker_init_fn`, and then restores any saved state."""
        if self._init is not None:
            self._init(number)
        self._first_counters = self._counters()
        if self._first_state is not None:
            self._restore(self._first_state)

    def get(self, timeout: float) -> Any:
        """Returns the next task, after carrying out any `Restore` messages before it."""
        while isinstance(task := self._tasks.get(timeout=timeout), Restore):
            self._restore(task.state)
        return task

    def put(self, result: tuple[Any, Any]) -> None:
        """Sends a task's result together with this DataLoader worker's present state."""
        if not self._searched:
            self._generators.search()
            self._searched = True
        counters = dict(self._counters().items() - self._first_counters.items())
        state = {"generators": self._generators.capture(), "counters": counters}
        self._results.put((TaskResult(result[0], self._number, state), result[1]))

    def _counters(self) -> dict[str, int]:
        """Returns a stream's integer attributes, in which it may count its epochs."""
        stream = self._dataset if isinstance(self._dataset, IterableDataset) else None
        attributes = getattr(stream, "__dict__", {})
        return {name: value for name, value in attributes.items() if type(value) is int}

    def _restore(self, state: WorkerState) -> None:
        self._generators.restore(state["generators"])
        for name, value in (self._first_counters | state["counters"]).items():
            vars(self._dataset)[name] = value
