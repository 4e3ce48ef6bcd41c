"""Data loaders of other libraries, as items of a `State`.

torchdata's `StatefulDataLoader` is saved, if a trial at the first start shows that its state is
enough. Its state holds neither the global generators nor a stream's shuffle buffer.
"""

from __future__ import annotations

import copy
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.errors import UsageError
from laststep.torch import _random
from laststep.torch._introspection import heap
from laststep.torch._parallel.ranks import rank_and_world_size
from laststep.torch._sources import dataset_state
from laststep.torch._sources.checksums import sample_checksum
from laststep.torch._sources.dataset_state import Snapshot, has_state
from laststep.torch._sources.settings import ONE_FORKED_WORKER

T = TypeVar("T")
_USE_LOADER = "use laststep.torch.Loader(dataset, batch_size, ...) in its place"
_EXTRA = "laststep"
_TRIAL_SAMPLES = 32

adapted: weakref.WeakSet[StatefulLoader] = weakref.WeakSet()
"""The loaders that a State holds. Their datasets' positions are theirs alone."""


def adapt(name: str, value: Any) -> Any | None:
    """Return what `State` saves in place of `value`, or None if that is no other library's loader.

    Raises `TypeError` for a loader whose position cannot be restored.
    """
    if heap.is_a(value, "DataLoaderAdapter"):
        raise TypeError(
            f"{name} is a loader of Accelerate, whose state lacks the epoch and the shuffled "
            f"order: {_USE_LOADER}, and pass that to accelerator.prepare() and to the State"
        )
    if heap.is_a(value, "StatefulDataLoader"):
        return StatefulLoader(name, value)
    if isinstance(value, DataLoader) and not has_state(value):
        raise TypeError(
            f"{name} is a DataLoader, which cannot tell or restore its position: {_USE_LOADER}"
        )
    return None


class StatefulLoader:
    """Saves a `StatefulDataLoader`, and has it resume without a draw from the global generators."""

    def __init__(self, name: str, loader: Any) -> None:
        self._name, self.loader = name, loader
        self._loaded: dict[str, Any] | None = None
        """The state that the next `iter()` will go on from."""
        self._order: int | None = None
        adapted.add(self)
        if loader.num_workers > 1 and not getattr(loader, "in_order", True):
            raise TypeError(f"{name} has in_order=False, so it cannot be resumed: leave that out")

    def on_join(self) -> None:
        """Follow the loader's iterators from now on."""
        # One reference is the loader's, and one is the argument.
        if self.loader._iterator is not None and sys.getrefcount(self.loader._iterator) > 2:
            raise UsageError(
                f"the script holds an iterator of {self._name} from before laststep.join(), which "
                "would start its data again after a resume: call iter() after join()"
            )
        vars(self.loader)["_get_iterator"] = self._new_iterator
        current_job.after_join(self._after_join)

    def _after_join(self) -> None:
        if self._loaded is None and (fault := self._trial()):
            raise UsageError(f"{self._name} cannot be resumed, since {fault}: {_USE_LOADER}")

    def _trial(self) -> str | None:
        loader = self.loader
        if isinstance(loader.dataset, IterableDataset):
            return _in_a_worker(loader, functools.partial(_stream_fault, loader))
        if self._first_indices(0) != self._first_indices(1):
            return "its sampler draws its order from the global generators, or has no seed"
        if not any(has_state(each) for each in self._samplers()) and self._sampler_moves_on():
            return "its sampler's order depends on a generator or a count that its state lacks"
        with dataset_state.undone(self._samplers()), _random.seeded(0):
            index = next(iter(loader._index_sampler), None)
        draws = functools.partial(_draws_unsaved, loader, index)
        if index is not None and _in_a_worker(loader, draws):
            return "its dataset draws random numbers from generators that its state lacks"
        return None

    def _samplers(self) -> list[Any]:
        found: list[Any] = []
        sampler = self.loader._index_sampler
        while sampler is not None and not any(sampler is each for each in found):
            found.append(sampler)
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
        return found

    def _read_indices(self, seed: int) -> int:
        with _random.seeded(seed):
            return sample_checksum(
                list(itertools.islice(self.loader._index_sampler, _TRIAL_SAMPLES))
            )

    def _first_indices(self, seed: int) -> int:
        with dataset_state.undone(self._samplers()):
            return self._read_indices(seed)

    def _sampler_moves_on(self) -> bool:
        with dataset_state.undone(self._samplers()):
            with _random.seeded(0):
                # torchdata's RandomSampler keeps its state in its iterator.
                saves_itself = has_state(iter(self._samplers()[-1]))
            return not saves_itself and self._read_indices(0) != self._read_indices(0)

    def _order_now(self) -> int | None:
        """Return a checksum of the epoch's order, unless the sampler itself saves that."""
        sampler = self._samplers()[-1]
        is_own = type(sampler).__module__.startswith("torchdata.") or has_state(sampler)
        is_stream = isinstance(self.loader.dataset, IterableDataset)
        return None if is_own or is_stream else self._first_indices(0)

    def _new_iterator(self) -> Any:
        make = functools.partial(type(self.loader)._get_iterator, self.loader)
        loaded, self._loaded, self._order = self._loaded, None, self._order_now()
        if not loaded or self.loader.next_iter_state is None:
            return make()
        finished, extra = loaded.get("_iterator_finished"), loaded.get(_EXTRA, {})
        if not finished and extra.get("order") not in (None, self._order):
            findings.note_difference(
                self._name,
                current_job.step() or 0,
                "its sampler gives another order than before the checkpoint, so this epoch "
                "misses some samples and repeats others",
            )
        # The iterator that this one continues has drawn its seed already.
        with _random.seeded(0):
            iterator = make()
        for sampler in self._samplers() if finished else ():
            if hasattr(sampler, "next_yielded"):
                sampler.next_yielded = None  # or the next epoch would start at the end
        return iterator

    def _parts(self) -> int:
        """Return the number of ranks that the loader splits its data between."""
        counts = (getattr(each, "num_replicas", None) for each in self._samplers())
        return next(filter(None, counts), rank_and_world_size()[1])

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state. Unlike the loader itself, this starts no iterator."""
        if self.loader._iterator is None:
            return self._loaded or {}
        epochs = [getattr(each, "epoch", None) for each in self._samplers()]
        extra = {
            "parts": self._parts(),
            "order": self._order,
            "epochs": [each if type(each) is int else None for each in epochs],
        }
        return {**self.loader.state_dict(), _EXTRA: extra}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next `iter()` go on from `state`."""
        extra = state.get(_EXTRA, {})
        if extra.get("parts", self._parts()) != self._parts():
            raise ValueError(
                f"{self._name} has a position in one of {extra['parts']} parts of the data, and "
                f"there are {self._parts()} now. Go back to that number of ranks; only "
                "laststep.torch.Loader can change it"
            )
        for sampler, epoch in zip(self._samplers(), extra.get("epochs", ()), strict=False):
            if epoch is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        self._loaded = dict(state)
        self.loader.load_state_dict({key: state[key] for key in state if key != _EXTRA})


class _CallInWorker(IterableDataset[Any]):
    def __init__(self, function: Callable[[], Any], loader: Any) -> None:
        self._function, self._loader = function, loader

    def __iter__(self) -> Iterator[Any]:
        object.__setattr__(get_worker_info(), "dataset", self._loader.dataset)
        if self._loader.num_workers and self._loader.worker_init_fn:
            self._loader.worker_init_fn(0)
        yield self._function()


def _in_a_worker(loader: Any, function: Callable[[], T]) -> T:
    """Return what `function` returns, from wherever the loader reads its dataset."""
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
    """Return whether a batch depends on more than its indices and what a checkpoint holds."""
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
    """Return why the loader's stream would not go on from its state, if it would not."""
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
