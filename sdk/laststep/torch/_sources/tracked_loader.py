"""Resumes a plain `torch.utils.data.DataLoader` exactly, without changing what it yields.

A *pass* is what one `iter(loader)` yields. To continue a pass in a new process takes three things:
the sampler's draws, so that the order is the same; the state of each worker's generators after the
last batch that was used, so that augmentation is the same; and giving each remaining batch to the
worker that would have loaded it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from laststep.errors import UsageError
from laststep.torch._sources import tracked_workers
from laststep.torch._sources.checksums import sample_checksum
from laststep.torch._sources.held_generators import DrawLog, HeldGenerators, States
from laststep.torch._sources.sampler_state import SamplerState

_MAX_READ_AHEAD = 128
"""The most batches that a framework may have taken from the loader and not yet used."""
_END = object()


def can_track(loader: Any) -> bool:
    """Returns whether `loader` is a DataLoader that uses PyTorch's own iterators."""
    return getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator


class TrackedLoader:
    """Makes one plain DataLoader resumable, by tracking its iterators from now until `close()`.

    Build it before the first `iter(loader)`. `describe` returns plain data for a checkpoint, and
    `resume` makes the next `iter(loader)` continue from there.

    With `whole`, it also restores what a framework adapter restores by itself: the random states of
    the batches that were loaded ahead, and the dataset's attributes as persistent workers got them.
    """

    def __init__(self, loader: Any, whole: bool = False) -> None:
        if loader.num_workers > 1 and not getattr(loader, "in_order", True):
            raise UsageError(
                "a DataLoader with in_order=False yields its batches in no fixed order, so it "
                "cannot be resumed: leave in_order out"
            )
        self.loader = loader
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        """Whether a resume has to load the batches that it skips."""
        self.whole = whole
        self._samplers = SamplerState(loader)
        self._held = self._generators(with_globals=False)
        self._forked_with: dict[str, Any] = {}
        """What had changed of the dataset's scalars when the latest DataLoader workers started."""
        self._scalars_as_built = _scalars_of(loader.dataset)
        self._pass: Pass | None = None
        self._next: Pass | None = None
        # Workers that an earlier `iter()` has left running do not report their states.
        vars(loader).update(_get_iterator=self._new_iterator, _iterator=None)

    def close(self) -> None:
        """Gives the loader its own iterators back, and stops its persistent workers."""
        vars(self.loader).pop("_get_iterator", None)
        if self.loader._iterator is not None:
            self.loader._iterator._shutdown_workers()
            self.loader._iterator = None

    @property
    def current(self) -> Pass | None:
        """The record of the latest `iter(loader)`."""
        return self._pass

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
        self._held = self._generators(with_globals=False)
        if batches is not None and self._pass is not None:
            return self.describe_pass(self._pass, batches)
        upcoming, running = self._next or Pass(self, 0), self.loader._iterator
        if self._next is None and running is not None and self.loader.persistent_workers:
            upcoming.seed, upcoming.reused = running.seed, True
            upcoming.first_states = running.finish_tasks()
        return {
            "held": self._held.capture(),
            "attributes": self._samplers.changed(),
            "seed": upcoming.seed,
            "reused": upcoming.reused,
            "first_states": upcoming.first_states,
            "forked_with": self._forked_with,
        }

    def describe_pass(self, current: Pass, batches: int) -> dict[str, Any]:
        """Returns the state after the first `batches` batches of the iteration `current`.

        Unlike `describe`, it searches and copies nothing large, so it may be called at every step.
        """
        # In this process, a step may have drawn from a dataset's generator since its batch came.
        is_current = not self.loader.num_workers and (self.whole or batches == current.batches)
        ahead = itertools.takewhile(lambda each: each[0] >= batches, reversed(current.loaded_with))
        return {
            "held": self._held.capture(),
            "attributes": current.attributes,
            "seed": current.seed,
            "reused": current.reused,
            "first_states": current.first_states,
            "states": [None] if self.is_stream or is_current else current.states_after(batches),
            "draws": current.draws.describe(),
            "ahead": dict(ahead),
            "forked_with": self._forked_with,
        }

    def refresh(self, described: Mapping[str, Any]) -> dict[str, Any]:
        """Returns an earlier result of `describe(None)` with the present generators and counters.

        It serves until the next `iter(loader)`, and is cheap enough for every step.
        """
        orders = {key: one for key, one in described["attributes"].items() if type(one) is not int}
        attributes = orders | self._samplers.changed_counters()
        return {**described, "held": self._held.capture(), "attributes": attributes}

    def continue_after(self, iterator: Any, reused: bool) -> None:
        """Makes the next `iter(loader)` keep the seed of an `iterator` from before tracking began.

        The DataLoader would have gone on with that iterator, and so would draw no new seed.
        """
        self._next = Pass(self, 0)
        self._next.seed, self._next.reused = int(iterator._base_seed), reused

    def resume(self, saved: Mapping[str, Any] | None, batches: int = 0) -> None:
        """Makes the next `iter(loader)` continue a saved epoch after its first `batches` batches.

        `saved` is a result of `describe`. If it is `None`, the batches are skipped and no state is
        restored. Skipped batches of a dataset with indices are not loaded, while a stream is read
        again during `iter()`. The caller has to restore the global random number generators.
        """
        self._next = upcoming = Pass(self, batches)
        if saved is None:
            return
        if not saved["reused"]:
            self.loader._iterator = None
        replays_stream = self.is_stream and "draws" in saved
        self._held = self._generators(with_globals=False)
        self._held.restore(saved["held"], create=not replays_stream)
        upcoming.load(saved)
        self._forked_with = saved.get("forked_with", {})

    def replace_next_pass(self, batches: Iterable[list[int]]) -> None:
        """Makes the next `iter(loader)` use `batches`, lists of indices, as its batch sampler."""
        self._next = self._next or Pass(self, 0)
        self._next.sampler = batches

    def _begin_pass(self) -> Pass:
        """Returns the record for a new `iter(loader)`, and makes it the current record.

        It is the one that `resume` has prepared with the saved state, if there is one.
        """
        self._pass, self._next = self._next or Pass(self, 0), None
        self._pass.begin()
        self._held.search()
        return self._pass

    def _new_iterator(self) -> Any:
        """Returns a DataLoader iterator that records the random states which a resume needs.

        This method is installed in place of the DataLoader's own `_get_iterator`.
        """
        if not self.loader.num_workers:
            return _InProcess(self)
        self.loader.check_worker_number_rationality()
        with self._dataset_as_first_forked() if self.whole else contextlib.nullcontext():
            return _InWorkers(self)

    @contextlib.contextmanager
    def _dataset_as_first_forked(self) -> Iterator[None]:
        """Gives workers that replace persistent ones the dataset's attributes as those had them.

        Persistent workers never see a later `dataset.set_epoch()`, so their successors must not.
        """
        attributes = getattr(self.loader.dataset, "__dict__", {})
        now = _scalars_of(self.loader.dataset)
        if self._next is None or not self._next.reused:
            self._forked_with = dict(now.items() - self._scalars_as_built.items())
        else:
            attributes.update(self._scalars_as_built | self._forked_with)
        try:
            yield
        finally:
            attributes.update(now)

    def _generators(self, with_globals: bool) -> HeldGenerators:
        names = ("generator", "sampler", "batch_sampler", "collate_fn", "dataset")
        return HeldGenerators({name: getattr(self.loader, name) for name in names}, with_globals)


def _scalars_of(dataset: Any) -> dict[str, Any]:
    attributes = getattr(dataset, "__dict__", {})
    return {name: value for name, value in attributes.items() if type(value) in (bool, int, float)}


class Pass:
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
        self.order: int | None = None
        """A checksum of the sampler's first batch of indices."""
        self.loaded_with: deque[tuple[int, States]] = deque(maxlen=_MAX_READ_AHEAD)
        """The number of each recent batch that this process has loaded, with its random states."""
        self._ahead: Mapping[int, States] = {}
        """The same for the batches that the saved run had loaded and not yet used."""
        self._unskipped: Callable[[], Any] | None = None

    def load(self, saved: Mapping[str, Any]) -> None:
        """Loads the seed and the states of an iteration that `TrackedLoader.describe` has saved."""
        self.seed, self.reused = saved["seed"], saved["reused"]
        self._saved_draws, self._ahead = saved.get("draws"), saved.get("ahead", {})
        self._tracked._samplers.restore(saved["attributes"])
        if len(saved["first_states"]) == len(self.first_states):  # unless num_workers has changed
            self.first_states = list(saved["first_states"])
            skips_indices = self.skip and not self._tracked.is_stream
            self.states = list((skips_indices and saved.get("states")) or self.first_states)

    def begin(self) -> None:
        """Records the samplers' state as an epoch begins, and starts to log their random states."""
        self.attributes = self._tracked._samplers.changed()
        self.generators = self._tracked._generators(with_globals=True)
        self.draws = DrawLog(self.generators, self._saved_draws)

    def indices(self) -> Iterator[Any]:
        """Returns an iterator over the sampler's indices, without those of the skipped batches."""
        if self._tracked.is_stream:
            return iter(self.sampler)
        fetch = self._unskipped = functools.partial(
            self._next_index, self.draws.call(lambda: iter(self.sampler))
        )
        return self._rest(fetch)

    def _next_index(self, indices: Iterator[Any]) -> Any:
        index = next(indices, _END)
        if self.order is None:
            self.order = sample_checksum(index)
        return index

    def skip_used(self) -> None:
        """Moves the sampler past the batches that were used before the checkpoint, once."""
        fetch, self._unskipped = self._unskipped, None
        if fetch:
            self.draws.repeat(fetch, self.skip)

    def _rest(self, fetch: Callable[[], Any]) -> Iterator[Any]:
        """Yields the sampler's indices from `fetch`, skipping the batches already trained on.

        The random states with which the sampler is read are logged, so that a resume gets the same
        order.
        """
        self.skip_used()
        while (index := self.draws.call(fetch)) is not _END:
            yield index

    def load_batch(self, fetch: Callable[[Any], Any], index: Any) -> Any:
        """Returns `fetch(index)`, a batch loaded in this process, and records its random states.

        A batch that the saved run had loaded ahead is loaded with the states that it had then. Its
        draws are already part of the checkpoint, so the generators are put back afterwards.
        """
        now, earlier = self.generators.capture(), self._ahead.get(self.batches)
        self.loaded_with.append((self.batches, earlier or now))
        if earlier is None:
            return fetch(index)
        self.generators.restore(earlier)
        try:
            return fetch(index)
        finally:
            self.generators.restore(now)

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

    def __init__(self, tracked: TrackedLoader, current: Pass) -> None:
        self._loader = loader = tracked.loader
        # New workers start the sampler twice and draw a seed. Reused ones did neither.
        self._index_sampler = _Indices(tracked, unused_passes=int(current.reused))
        self.generator = loader.generator if current.seed is None else torch.Generator()
        self.multiprocessing_context = tracked_workers.Context(
            loader.multiprocessing_context, current.seed, current.states
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def owner_of(iterator: Any) -> Any | None:
    """Returns the DataLoader of an iterator that a `TrackedLoader` has made, or else `None`."""
    return iterator._pass._tracked.loader if isinstance(iterator, _InProcess | _InWorkers) else None


class _InProcess(_SingleProcessDataLoaderIter):
    """Iterates over a DataLoader with `num_workers=0`, and records random states for a resume."""

    _finished = False  # torchdata's loader asks its iterators

    def __init__(self, tracked: TrackedLoader) -> None:
        self._is_stream, self._held, loader = tracked.is_stream, tracked._held, tracked.loader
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
            if tracked.whole:
                fetcher = self._dataset_fetcher
                fetcher.fetch = functools.partial(current.load_batch, fetcher.fetch)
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
        try:
            batch = self._pass.draws.call(fetch) if self._is_stream else fetch()
        except Exception as error:
            if not isinstance(error, StopIteration):  # the script may go on with the next batch
                self._pass.count_batch(0, self._state())
            raise
        if self._pass.batches == self._pass.skip:
            self._generators.search()
            self._held.search()
            if not self._is_stream:  # a stream makes its generators again when it is read again
                self._pass.generators.search()
        self._pass.count_batch(0, self._state())
        return batch


class _InWorkers(_MultiProcessingDataLoaderIter):
    """Iterates over a DataLoader with worker processes, and records their states for a resume.

    With persistent workers, the same iterator serves every `iter(loader)`.
    """

    _shutdown = True  # for `__del__`, should the constructor fail early
    _finished = False  # torchdata's loader asks its iterators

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

    def _process_data(self, *arguments: Any) -> Any:
        """Counts the batch that is about to be returned, also if it is an error from a worker."""
        result = self._arrived.pop(self._rcvd_idx - 1)
        self._pass.count_batch(result.worker, result.state)
        return super()._process_data(*arguments)  # type: ignore[no-untyped-call]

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
