"""Tries out whether the state of a torchdata `StatefulDataLoader` is enough for an exact resume.

That state holds neither the global random number generators nor a stream's shuffle buffer. The
trial reads a few samples in several ways and compares them. It leaves the loader as it was.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from laststep.torch import _random
from laststep.torch._sources import dataset_state
from laststep.torch._sources.checksums import sample_checksum
from laststep.torch._sources.dataset_state import Snapshot, has_state
from laststep.torch._sources.settings import ONE_FORKED_WORKER

T = TypeVar("T")
_TRIAL_SAMPLES = 32


def why_unresumable(loader: Any) -> str | None:
    """Returns why `loader` would not continue exactly from its state, or `None` if it would."""
    if isinstance(loader.dataset, IterableDataset):
        return _in_a_worker(loader, functools.partial(_stream_fault, loader))
    if order_checksum(loader, 0) != order_checksum(loader, 1):
        return "its sampler draws its order from the global generators, or has no seed"
    if not any(has_state(each) for each in samplers_of(loader)) and _has_unsaved_order(loader):
        return "its sampler's order depends on a generator or a count that its state lacks"
    with dataset_state.undone(samplers_of(loader)), _random.seeded(0):
        index = next(iter(loader._index_sampler), None)
    draws = functools.partial(_draws_unsaved, loader, index)
    if index is not None and _in_a_worker(loader, draws):
        return "its dataset draws random numbers from generators that its state lacks"
    return None


def samplers_of(loader: Any) -> list[Any]:
    """Returns a DataLoader's samplers, outermost first: any batch sampler, then what it wraps."""
    found: list[Any] = []
    sampler = loader._index_sampler
    while sampler is not None and not any(sampler is each for each in found):
        found.append(sampler)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return found


def order_checksum(loader: Any, seed: int) -> int:
    """Returns a checksum of the first indices that a DataLoader's sampler would yield.

    The global random number generators are seeded with `seed` for this trial, and the samplers are
    put back as they were.
    """
    with dataset_state.undone(samplers_of(loader)):
        return _read_indices(loader, seed)


def _read_indices(loader: Any, seed: int) -> int:
    """Reads the first indices with the global generators seeded, and returns their checksum."""
    with _random.seeded(seed):
        return sample_checksum(list(itertools.islice(loader._index_sampler, _TRIAL_SAMPLES)))


def _has_unsaved_order(loader: Any) -> bool:
    """Returns whether a DataLoader's sampler reshuffles at each `iter()` and saves no state."""
    with dataset_state.undone(samplers_of(loader)):
        with _random.seeded(0):
            # torchdata's RandomSampler keeps its state in its iterator.
            saves_itself = has_state(iter(samplers_of(loader)[-1]))
        return not saves_itself and _read_indices(loader, 0) != _read_indices(loader, 0)


class _CallInWorker(IterableDataset[Any]):
    """A dataset whose only sample is the result of a function, to run it in a DataLoader worker."""

    def __init__(self, function: Callable[[], Any], loader: Any) -> None:
        self._function, self._loader = function, loader

    def __iter__(self) -> Iterator[Any]:
        object.__setattr__(get_worker_info(), "dataset", self._loader.dataset)
        if self._loader.num_workers and self._loader.worker_init_fn:
            self._loader.worker_init_fn(0)
        yield self._function()


def _in_a_worker(loader: Any, function: Callable[[], T]) -> T:
    """Returns the result of `function`, a trial read of `loader`'s dataset, and undoes its effects.

    The function runs in a forked DataLoader worker if the loader uses workers, or if the dataset
    holds open files or iterators. Otherwise it runs in this process.
    """
    dataset = loader.dataset
    if not loader.num_workers and not dataset_state.open_iterators(dataset):
        with dataset_state.undone(dataset):
            return function()
    options: dict[str, Any] = ONE_FORKED_WORKER
    with _random.seeded(0), dataset_state.file_offsets_kept(dataset):
        result: T = next(
            iter(DataLoader(_CallInWorker(function, loader), batch_size=None, **options))
        )
    return result


def _draws_unsaved(loader: Any, index: Any) -> bool:
    """Returns whether the batch at `index` depends on random state that no checkpoint holds."""
    snapshot, found = Snapshot(loader.dataset), []
    # In the training process, the global generators are saved with the State.
    for seed in (0, 1 if loader.num_workers else 0):
        with _random.seeded(seed):
            if loader.batch_sampler is None:
                samples = loader.dataset[index]
            elif fetch_all := getattr(loader.dataset, "__getitems__", None):
                samples = fetch_all(index)
            else:
                samples = [loader.dataset[each] for each in index]
            found.append(sample_checksum(loader.collate_fn(samples)))
        if has_state(loader.dataset):
            snapshot.undo()()
    return found[0] != found[1]


def _stream_fault(loader: Any) -> str | None:
    """Returns why the loader's stream would not continue from its state, or `None` if it would."""
    dataset = loader.dataset
    if dataset_state.shuffles_without_a_seed(dataset):
        return "its stream is shuffled without a seed"
    if dataset_state.open_iterators(dataset):
        return None  # it cannot be read twice

    def read(samples: Iterator[Any], seed: int, count: int) -> int:
        with _random.seeded(seed):
            return sample_checksum(list(itertools.islice(samples, count)))

    snapshot = Snapshot(dataset)
    with _random.seeded(0):
        samples = iter(dataset)
    start = read(samples, 0, 3)
    states = [
        copy.deepcopy(each.state_dict()) if has_state(each) else None for each in (dataset, samples)
    ]
    expected = read(samples, 1, _TRIAL_SAMPLES)
    del samples
    snapshot.undo()()
    replays = all(each is None for each in states)
    with _random.seeded(2):
        if states[0] is not None:
            dataset.load_state_dict(states[0])
        again: Any = iter(dataset)
        if states[1] is not None and again is not dataset:
            again.load_state_dict(states[1])
    if replays and read(again, 2, 3) != start:
        return "its stream has no state_dict(), and gives other samples when it is read again"
    if read(again, 2 if replays or loader.num_workers else 1, _TRIAL_SAMPLES) != expected:
        return "its stream's state leaves something out, such as a shuffle buffer or a generator"
    return None
