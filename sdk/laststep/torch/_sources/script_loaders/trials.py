"""Tries out whether a resume could find its position in the stream of a script's data loader.

A trial reads a few samples in several ways and compares them. It leaves the stream as it was.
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


def is_repeatable(stream: Any, iterate: Callable[[], Iterator[Any]], loader: Any) -> bool:
    """Returns whether `stream` gives the same samples for the same seeds.

    `iterate` starts it. It is the dataset of the DataLoader `loader`, or a pipeline around that.
    """
    if dataset_state.shuffles_without_a_seed(stream):
        return False

    def read() -> int:
        with _random.seeded(0):
            return sample_checksum(list(itertools.islice(iterate(), _TRIAL_SAMPLES)))

    return _in_a_worker(stream, loader, read) == _in_a_worker(stream, loader, read)


def has_whole_state(loader: Any) -> bool:
    """Returns whether a stream has a `state_dict` from which it continues exactly.

    Such a state often lacks a shuffle buffer, and never has the global random number generators.
    """
    if dataset_state.hugging_face_generators(loader.dataset):
        return False  # a short trial may not show what the buffer loses
    return _in_a_worker(loader.dataset, loader, functools.partial(_continues, loader))


class _CallInWorker(IterableDataset[Any]):
    """A dataset whose only sample is the result of a function, to run it in a DataLoader worker."""

    def __init__(self, function: Callable[[], Any], loader: Any) -> None:
        self._function, self._loader = function, loader

    def __iter__(self) -> Iterator[Any]:
        object.__setattr__(get_worker_info(), "dataset", self._loader.dataset)
        if self._loader.num_workers and self._loader.worker_init_fn:
            self._loader.worker_init_fn(0)
        yield self._function()


def _in_a_worker(stream: Any, loader: Any, function: Callable[[], T]) -> T:
    """Returns the result of `function`, a trial read of `stream`, and undoes its effects.

    The function runs in a forked DataLoader worker if `loader` reads the stream in workers, or if
    the stream holds open files or iterators. Otherwise it runs in this process.
    """
    if stream is not loader.dataset or not (
        loader.num_workers or dataset_state.open_iterators(stream)
    ):
        with dataset_state.undone([stream, loader.collate_fn]):
            return function()
    options: dict[str, Any] = ONE_FORKED_WORKER
    with _random.seeded(0), dataset_state.file_offsets_kept(stream):
        result: T = next(
            iter(DataLoader(_CallInWorker(function, loader), batch_size=None, **options))
        )
    return result


def _continues(loader: Any) -> bool:
    """Returns whether the loader's stream gives the same samples again after a load of a state."""
    dataset = loader.dataset
    if dataset_state.open_iterators(dataset):
        return has_state(dataset)  # it cannot be read twice

    def read(samples: Iterator[Any], seed: int, count: int) -> int:
        with _random.seeded(seed):
            taken = list(itertools.islice(samples, count))
            crc, first = sample_checksum(taken), taken[: loader.batch_size or 1]
            batch = first and loader.collate_fn(first if loader.batch_size else first[0])
            return sample_checksum(batch, crc)

    snapshot = Snapshot(dataset)
    with _random.seeded(0):
        samples = iter(dataset)
    read(samples, 0, 3)
    states = [
        copy.deepcopy(each.state_dict()) if has_state(each) else None for each in (dataset, samples)
    ]
    if all(each is None for each in states):
        return False
    expected = read(samples, 1, _TRIAL_SAMPLES)
    del samples
    snapshot.undo()()
    try:
        with _random.seeded(2):
            if states[0] is not None:
                dataset.load_state_dict(states[0])
            again: Any = iter(dataset)
            if states[1] is not None and again is not dataset:
                again.load_state_dict(states[1])
        return read(again, 2 if loader.num_workers else 1, _TRIAL_SAMPLES) == expected
    except Exception:  # the stream can still be read again from its start
        return False
