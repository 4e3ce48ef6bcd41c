"""Resumes a plain `torch.utils.data.DataLoader` exactly, without changing what it yields.

A *pass* is what one `iter(loader)` yields. To continue a pass in a new process takes three things:
the sampler's draws, so that the order is the same; the state of each worker's generators after the
last batch that was used, so that augmentation is the same; and giving each remaining batch to the
worker that would have loaded it.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from laststep.errors import UsageError
from laststep.torch._sources.held_generators import DrawLog, HeldGenerators
from laststep.torch._trainers import tracked_workers
from laststep.torch._trainers.sampler_state import SamplerState

_MAX_READ_AHEAD = 16
"""The most batches that a framework may have taken from the loader and not yet used."""
_END = object()


def can_track(loader: Any) -> bool:
    """Returns whether `loader` is a DataLoader that uses PyTorch's own iterators."""
    return getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator


class TrackedLoader:
    """Makes one plain DataLoader resumable, by tracking its iterators from now until `close()`.

    Build it before the first `iter(loader)`. `describe` returns plain data for a checkpoint, and
    `resume` makes the next `iter(loader)` continue from there.
    """

    def __init__(self, loader: Any) -> None:
        if loader.num_workers > 1 and not getattr(loader, "in_order", True):
            raise UsageError(
                "a DataLoader with in_order=False yields its batches in no fixed order, so it "
                "cannot be resumed: leave in_order out"
            )
        self.loader = loader
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self._samplers = SamplerState(loader)
        self._pass: _Pass | None = None
        self._next: _Pass | None = None
        # Workers that an earlier `iter()` has left running do not report their states.
        vars(loader).update(_get_iterator=self._new_iterator, _iterator=None)

    def close(self) -> None:
        """Gives the loader its own iterators back, and stops its persistent workers."""
        vars(self.loader).pop("_get_iterator", None)
        if self.loader._iterator is not None:
            self.loader._iterator._shutdown_workers()
            self.loader._iterator = None

    @property
    def batches(self) -> int:
        """The number of batches that the current `iter(loader)` has yielded or skipped."""
        return self._pass.batches if self._pass else 0

    def describe(self, batches: int | None) -> dict[str, Any]:
        """Returns the DataLoader's state for a checkpoint, as of `batches` batches into the epoch.

        That state is its seed, its random states and its samplers' counters. If `batches` is
        `None`, the epoch is over, read to its end or not, and the state is that for the next
        `iter(loader)`.
        """
        current = self._pass
        held = self._generators(with_globals=False).capture()
        if batches is None or current is None:
            upcoming, running = self._next or _Pass(self, 0), self.loader._iterator
            if self._next is None and running is not None:
                upcoming.seed, upcoming.reused = running.seed, True
                upcoming.first_states = running.finish_tasks()
            return {
                "held": held,
                "attributes": self._samplers.changed(),
                "seed": upcoming.seed,
                "reused": upcoming.reused,
                "first_states": upcoming.first_states,
            }
        # In this process, a step may have drawn from a dataset's generator since its batch came.
        is_current = not self.loader.num_workers and batches == current.batches
        return {
            "held": held,
            "attributes": current.attributes,
            "seed": current.seed,
            "reused": current.reused,
            "first_states": current.first_states,
            "states": [None] if self.is_stream or is_current else current.states_after(batches),
            "draws": current.draws.describe(),
        }

    def resume(self, saved: Mapping[str, Any] | None, batches: int = 0) -> None:
        """Makes the next `iter(loader)` continue a saved epoch after its first `batches` batches.

        `saved` is a result of `describe`. If it is `None`, the batches are skipped and no state is
        restored. Skipped batches of a dataset with indices are not loaded, while a stream is read
        again during `iter()`. The caller has to restore the global random number generators.
        """
        self._next = upcoming = _Pass(self, batches)
        if saved is None:
            return
        if not saved["reused"]:
            self.loader._iterator = None
        replays_stream = self.is_stream and "draws" in saved
        self._generators(with_globals=False).restore(saved["held"], create=not replays_stream)
        upcoming.load(saved)

    def replace_next_pass(self, batches: Iterable[list[int]]) -> None:
        """Makes the next `iter(loader)` use `batches`, lists of indices, as its batch sampler."""
        self._next = self._next or _Pass(self, 0)
        self._next.sampler = batches

    def _begin_pass(self) -> _Pass:
        """Returns the record for a new `iter(loader)`, and makes it the current record.

        It is the one that `resume` has prepared with the saved state, if there is one.
        """
        self._pass, self._next = self._next or _Pass(self, 0), None
        self._pass.begin()
        return self._pass

    def _new_iterator(self) -> Any:
        """Returns a DataLoader iterator that records the random states which a resume needs.

        This method is installed in place of the DataLoader's own `_get_iterator`.
        """
        if not self.loader.num_workers:
            return _InProcess(self)
        self.loader.check_worker_number_rationality()
        return _InWorkers(self)

    def _generators(self, with_globals: bool) -> HeldGenerators:
        names = ("generator", "sampler", "batch_sampler", "collate_fn", "dataset")
        return HeldGenerators({name: getattr(self.loader, name) for name in names}, with_globals)


class _Pass:
    """Records what a resume needs to continue one `iter(loader)` of a plain DataLoader.

    That is the base seed, the random states that the sampler used, and each DataLoader worker's
    random states and counters.
    """

    def __init__(self, tracked: TrackedLoader, skip: int) -> None:
        self._tracked, self.skip, self.batches = tracked, skip, skip
        """`skip` is how many of the first batches were used before the checkpoint."""
        self.sampler: Iterable[Any] = tracked.loader._index_sampler
        self.seed: int | None = None
        self.reused = False
        """Whether this iteration runs on persistent workers that an earlier one has started."""
        self.first_states: list[Any] = [None] * max(tracked.loader.num_workers, 1)
        """Each DataLoader worker's random states and counters at the start of this iteration."""
        self.states = self.first_states
        self.attributes: dict[tuple[str, str], Any] = {}
        self._saved_draws: Mapping[str, Any] | None = None
        self._history: deque[list[Any]] = deque(maxlen=_MAX_READ_AHEAD)

    def load(self, saved: Mapping[str, Any]) -> None:
        """Loads the seed and the states of an iteration that `TrackedLoader.describe` has saved."""
        self.seed, self.reused = saved["seed"], saved["reused"]
        self._saved_draws = saved.get("draws")
        self._tracked._samplers.restore(saved["attributes"])
        if len(saved["first_states"]) == len(self.first_states):  # unless num_workers has changed
            self.first_states = list(saved["first_states"])
            skips_indices = self.skip and not self._tracked.is_stream
            self.states = list((skips_indices and saved.get("states")) or self.first_states)

    def begin(self) -> None:
        """Records the samplers' state as an epoch begins, and starts to log their random states."""
        self.attributes = self._tracked._samplers.changed()
        self.draws = DrawLog(self._tracked._generators(with_globals=True), self._saved_draws)

    def indices(self) -> Iterator[Any]:
        """Returns an iterator over the sampler's indices, without those of the skipped batches."""
        if self._tracked.is_stream:
            return iter(self.sampler)
        return self._rest(self.draws.call(lambda: iter(self.sampler)))

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        """Yields from the sampler's iterator `indices`, skipping the batches already trained on.

        The random states with which the sampler is read are logged, so that a resume gets the same
        order.
        """
        fetch = functools.partial(next, indices, _END)
        self.draws.repeat(fetch, self.skip)
        while (index := self.draws.call(fetch)) is not _END:
            yield index

    def count_batch(self, worker: int, state: Any) -> None:
        """Records that the DataLoader has yielded one more batch.

        `worker` is the id of the DataLoader worker that loaded it, and `state` has that worker's
        random states and counters right afterwards.
        """
        self._history.append(self.states)
        self.states = [*self.states[:worker], state, *self.states[worker + 1 :]]
        self.batches += 1

    def states_after(self, batches: int) -> list[Any]:
        """Returns each DataLoader worker's random states and counters after `batches` batches.

        A trainer may have prefetched further batches. Raises `ValueError` if it is so far ahead
        that those states are no longer kept.
        """
        ahead = self.batches - batches
        if not 0 <= ahead <= len(self._history):
            raise ValueError(
                f"the DataLoader has yielded {self.batches} batches and the steps have used "
                f"{batches}, but a checkpoint allows for at most {_MAX_READ_AHEAD} in between: "
                "prefetch fewer batches outside the DataLoader"
            )
        return self._history[-ahead] if ahead else self.states


class _Indices:
    """Stands in for a DataLoader's sampler, and leaves out the batches that a resume skips.

    Its first `unused_passes` iterations are empty. PyTorch starts the sampler one extra time for
    new workers, which must not draw random numbers if the saved epoch ran on reused workers.
    """

    def __init__(self, tracked: TrackedLoader, unused_passes: int) -> None:
        self._tracked, self._unused_passes = tracked, unused_passes

    def __len__(self) -> int:
        return len(self._tracked.loader._index_sampler)

    def __iter__(self) -> Iterator[Any]:
        self._unused_passes -= 1
        if self._unused_passes >= 0 or self._tracked._pass is None:
            return iter(())
        return self._tracked._pass.indices()


class _View:
    """Stands in for a DataLoader while PyTorch builds an iterator from it.

    It swaps in a sampler and a multiprocessing context that record and restore random states, and
    forwards other attributes to the real DataLoader.
    """

    def __init__(self, tracked: TrackedLoader, current: _Pass) -> None:
        self._loader = loader = tracked.loader
        # New workers start the sampler twice and draw a seed. Reused ones did neither.
        self._index_sampler = _Indices(tracked, unused_passes=int(current.reused))
        self.generator = loader.generator if current.seed is None else torch.Generator()
        self.multiprocessing_context = tracked_workers.Context(
            loader.multiprocessing_context, current.seed, current.states
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _InProcess(_SingleProcessDataLoaderIter):
    """Iterates over a DataLoader with `num_workers=0`, and records random states for a resume."""

    def __init__(self, tracked: TrackedLoader) -> None:
        self._is_stream, loader = tracked.is_stream, tracked.loader
        self._pass = current = tracked._begin_pass()
        current.reused = False
        if self._is_stream:
            current.seed = None  # drawing it is part of the replay
        start = functools.partial(super().__init__, _View(tracked, current))
        roots = {"collate_fn": loader.collate_fn, "dataset": loader.dataset}
        self._generators = HeldGenerators(roots, with_globals=False)
        if self._is_stream:
            current.draws.call(start)
            current.draws.repeat(self._discard_batch, current.skip)
        else:
            start()
            self._generators.restore((current.states[0] or {}).get("generators", {}))
            current.first_states = current.first_states if current.skip else [self._state()]
            current.states = [self._state()]
        current.seed = int(self._base_seed)

    def _state(self) -> dict[str, Any]:
        return {"generators": self._generators.capture(), "counters": {}}

    def _discard_batch(self) -> None:
        try:
            super()._next_data()  # type: ignore[no-untyped-call]
        except StopIteration:
            return

    def _next_data(self) -> Any:
        fetch: Any = super()._next_data
        batch = self._pass.draws.call(fetch) if self._is_stream else fetch()
        if self._pass.batches == self._pass.skip:
            self._generators.search()
        self._pass.count_batch(0, self._state())
        return batch


class _InWorkers(_MultiProcessingDataLoaderIter):
    """Iterates over a DataLoader with worker processes, and records their states for a resume.

    With persistent workers, the same iterator serves every `iter(loader)`.
    """

    _shutdown = True  # for `__del__`, should the constructor fail early

    def __init__(self, tracked: TrackedLoader) -> None:
        self._tracked = tracked
        self._pass = tracked._begin_pass()
        self._arrived: dict[int, tracked_workers.TaskResult] = {}
        self._latest = list(self._pass.states)
        self._turns_to_skip = 0
        super().__init__(_View(tracked, self._pass))

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Begins an epoch, as PyTorch's method does, and continues from any saved state.

        After a resume, the DataLoader workers get their random states back, and the batches that
        were used before the checkpoint are skipped.
        """
        if not first_iter:
            self._pass = self._tracked._begin_pass()
            self._pass.reused = True
            for queue, state in zip(self._index_queues, self._pass.states, strict=True):
                if state is not None:
                    queue.put(tracked_workers.Restore(state))
        current, is_stream = self._pass, self._tracked.is_stream
        if first_iter:
            self.seed = int(self._base_seed) if current.seed is None else current.seed
        current.seed = self.seed
        self._turns_to_skip = 0 if is_stream else current.skip % self._num_workers
        super()._reset(loader, first_iter)
        self._arrived.clear()
        if not first_iter and (is_stream or not current.skip):
            # Each worker has finished the last pass's tasks, and confirmed the new pass.
            current.first_states = current.states = list(self._latest)
        if is_stream:
            current.batches = 0
            for _ in range(current.skip):
                next(self, None)

    def _try_put_index(self) -> None:
        """Asks a DataLoader worker to load the next batch.

        After a resume, it first skips turns in PyTorch's round robin, so that each batch goes to
        the same worker as it would have in an uninterrupted run.
        """
        for _ in range(self._turns_to_skip):
            next(self._worker_queue_idx_cycle)
        self._turns_to_skip = 0
        super()._try_put_index()

    def _get_data(self) -> Any:
        """Receives a batch from a DataLoader worker, and records the random states sent with it.

        It returns the batch's number and the batch, as PyTorch's own method does.
        """
        result, data = super()._get_data()  # type: ignore[no-untyped-call]
        self._latest[result.worker] = result.state
        if isinstance(result.task, int):
            self._arrived[result.task] = result
        return result.task, data

    def _next_data(self) -> Any:
        batch = super()._next_data()  # type: ignore[no-untyped-call]
        result = self._arrived.pop(self._rcvd_idx - 1)
        self._pass.count_batch(result.worker, result.state)
        return batch

    def finish_tasks(self) -> list[Any]:
        """Waits for persistent workers to finish the batches in flight, and returns their states.

        If an epoch is left early, the workers still load the batches that were requested, which
        uses random numbers. The next epoch starts from their random states after that.
        """
        for task, info in list(self._task_info.items()):
            while len(self._task_info[task]) == 1 and self._workers_status[info[0]]:
                number, data = self._get_data()
                self._tasks_outstanding -= 1
                self._task_info[number] = (self._arrived[number].worker, data)
                if type(data).__name__ == "_IterableDatasetStopIteration":
                    self._workers_status[data.worker_id] = False
        return list(self._latest)
