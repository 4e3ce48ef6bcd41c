"""Finds out whether the `state_dict` of another library's loader is enough to resume it.

A loader whose state is incomplete is read again from the start of its epoch instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

from laststep._adapters import trainers
from laststep.errors import UsageError
from laststep.torch._sources.held_generators import HeldGenerators, States


def is_stateful(loader: Any) -> bool:
    """Returns whether `loader` has `state_dict` and `load_state_dict`."""
    return all(hasattr(loader, name) for name in ("state_dict", "load_state_dict"))


def is_from_torchdata(value: Any) -> bool:
    """Returns whether `value` is torchdata's `StatefulDataLoader` or one of its samplers."""
    return any(kind.__module__.startswith("torchdata.stateful") for kind in type(value).__mro__)


def has_complete_state(loader: Any) -> bool:
    """Returns whether a loader's `state_dict` is enough to resume it with the same batches.

    It is not enough if, for example, its DataLoader workers draw random numbers.
    """
    if not is_stateful(loader) or _workers_have_drawn(loader):
        return False
    if not is_from_torchdata(loader):
        return True
    if isinstance(loader.dataset, data.IterableDataset):
        return not _has_shuffle_buffer(getattr(loader.dataset, "_ex_iterable", None))
    # It skips through any other sampler, which may by then have shuffled differently.
    batches = loader._index_sampler
    sampler = batches.sampler if is_from_torchdata(batches) else batches
    is_fixed = type(sampler) in (data.SequentialSampler, data.DistributedSampler)
    return is_fixed or is_from_torchdata(sampler) or is_stateful(sampler)


def watch_workers(loader: Any, patches: trainers.Patches) -> None:
    """Makes the workers of a DataLoader subclass report whether they draw random numbers."""
    is_watched = isinstance(getattr(loader, "collate_fn", None), _RandomDrawDetector)
    if isinstance(loader, data.DataLoader) and loader.num_workers and not is_watched:
        watch = _RandomDrawDetector(loader.collate_fn, loader.worker_init_fn)
        patches.set(loader, "collate_fn", watch)
        patches.set(loader, "worker_init_fn", watch.start)


def require_resumable_workers(loader: Any) -> None:
    """Raises `UsageError` if a loader's persistent DataLoader workers draw random numbers."""
    # Their generators go on from one epoch to the next, and cannot be saved.
    if _workers_have_drawn(loader) and loader.persistent_workers and trainers.in_job():
        raise UsageError(
            f"the persistent workers of a {type(loader).__name__} draw random numbers, and their "
            "generators cannot be saved: set persistent_workers=False, or use a plain DataLoader, "
            "which laststep resumes by itself"
        )


class _RandomDrawDetector:
    """Wraps a `collate_fn`, to detect whether DataLoader workers draw random numbers.

    A worker that has drawn one sets `flag`, which is in shared memory for the rank to read.
    """

    def __init__(self, collate: Callable[[Any], Any], init: Callable[[int], None] | None) -> None:
        self._collate, self._init = collate, init
        self.flag = torch.zeros((), dtype=torch.bool, device="cpu")
        self.flag.share_memory_()  # type: ignore[no-untyped-call]
        self._generators: HeldGenerators | None = None
        self._at_start: States = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_collate"), name)

    def start(self, worker_id: int) -> None:
        """Records the random generators' states when a DataLoader worker starts.

        It takes the place of the loader's `worker_init_fn`, which it calls first.
        """
        if self._init is not None:
            self._init(worker_id)
        dataset = getattr(data.get_worker_info(), "dataset", None)
        roots = {"collate_fn": self._collate, "dataset": None if is_stateful(dataset) else dataset}
        self._generators = HeldGenerators(roots, with_globals=True)
        self._at_start = self._generators.capture()

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._generators and not self.flag and self._generators.capture() != self._at_start:
            self.flag.fill_(True)
        return batch


def _workers_have_drawn(loader: Any) -> bool:
    watch = getattr(loader, "collate_fn", None)
    return isinstance(watch, _RandomDrawDetector) and bool(watch.flag)


def _has_shuffle_buffer(examples: Any) -> bool:
    """Returns whether a Hugging Face `IterableDataset` shuffles through a buffer.

    Its `state_dict` lacks that buffer's contents. `examples` is the dataset's `_ex_iterable`.
    """
    inner = [getattr(examples, "ex_iterable", None), *getattr(examples, "ex_iterables", ())]
    is_buffer = "BufferShuffled" in type(examples).__name__
    return is_buffer or any(_has_shuffle_buffer(each) for each in inner if each is not None)
