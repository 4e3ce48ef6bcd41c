"""Holds a Loader's settings, and builds the PyTorch DataLoader that does its loading."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from laststep.batching import micro_batches
from laststep.torch._random import derive, seeded

ONE_FORKED_WORKER = {"num_workers": 1, "multiprocessing_context": "fork"}
"""DataLoader options for reading a copy of the dataset in a process with its own generators."""


@dataclass(frozen=True)
class ReadMode:
    """The circumstances of one `iter(loader)`, such as whether a prefetching thread reads it.

    They decide, for example, whether the dataset is read in this process or in a forked copy.
    """

    aside: bool = False
    """Whether another iterator is in the middle of an epoch, and must not be disturbed."""
    threaded: bool = False
    """Whether a prefetching thread reads, where seeding would disturb training's random numbers."""
    is_training_loop: bool = False
    """Whether the reader looks like the training loop, which the other ranks will start too."""
    feeds_steps: Callable[[], bool] = bool
    """A function that says whether the iterator is known by now to feed training steps."""


@dataclass(frozen=True)
class LoaderSettings:
    """The arguments of one Loader, with the arithmetic that divides a step between the ranks."""

    dataset: Any
    batch_size: int
    seed: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    options: dict[str, Any]
    """The keyword arguments that go to PyTorch's DataLoader."""
    global_batch_size: int | None = None
    _last_epoch: list[int] = field(default_factory=list)
    """The epoch that the dataset was last given, in a list since the class is frozen."""

    def full_step(self, world_size: int) -> int:
        """Returns the number of samples in one full-sized training step, summed over all ranks."""
        return self.global_batch_size or self.batch_size * world_size

    def part(self, step: list[Any], rank: int, world_size: int) -> Any:
        """Returns this rank's share of `step`, the samples or indices of one step over all ranks.

        The share is a list. With a `global_batch_size`, it is a pair instead: `len(step)`, and the
        samples and the loss weight of each of this rank's micro-batches.
        """
        if self.global_batch_size is None:
            return rank_part(step, rank, world_size)
        batches = micro_batches(len(step), self.batch_size, rank, world_size)
        return len(step), [([step[at] for at in each.positions], each.weight) for each in batches]

    def batch(self, part: Any, load: Callable[[list[Any]], Any] = list) -> Any:
        """Loads and collates this rank's batch, or micro-batches, for one step.

        `part` is this rank's samples or indices, as `self.part` returns them. `load` turns a list
        of those into a list of samples.
        """
        if self.global_batch_size is None:
            return self.collate(load(part))
        size, lists = part
        return size, [(self.collate(load(each)), weight) for each, weight in lists]

    def data_loader(self, batches: Any, **overrides: Any) -> DataLoader[Any]:
        """Builds the PyTorch DataLoader that does a Loader's loading, with the script's options.

        `batches` is laststep's wrapper of the dataset, which yields whole batches. It must have the
        attributes `settings` and `base_seed`, which the DataLoader workers read when they start.
        """
        options = self.options | overrides
        options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
        # Without a generator of its own, each iter() would draw from the global one.
        generator = torch.Generator().manual_seed(self.seed)
        return DataLoader(batches, None, collate_fn=_unchanged, generator=generator, **options)

    def base_seed(self, epoch: int, rank: int | None) -> int:
        """Returns the seed of DataLoader worker 0 in an epoch, to which each worker adds its id."""
        # Some datasets subtract the id again, so that all workers shuffle alike.
        return derive(self.seed, epoch, rank, "workers") >> 2

    def set_epoch(self, epoch: int, again: bool = True) -> None:
        """Calls the dataset's `set_epoch` if it has that method.

        With `again=False`, the call is skipped if the dataset's last call had the same epoch.
        """
        if hasattr(self.dataset, "set_epoch") and (again or self._last_epoch != [epoch]):
            self._last_epoch[:] = [epoch]
            self.dataset.set_epoch(epoch)


def rank_part(samples: list[Any], rank: int, world_size: int) -> list[Any]:
    """Returns the samples that one rank takes from `samples`, which are those of a whole step.

    If there are fewer samples than ranks, a rank that would get none repeats another rank's sample.
    """
    return samples[rank::world_size] or [samples[rank % len(samples)]]


def set_worker_seed(seed: int) -> None:
    """Sets what `get_worker_info().seed` returns, if this process is a DataLoader worker."""
    if info := get_worker_info():
        object.__setattr__(info, "seed", seed % 2**63)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """Prepares a new DataLoader worker, and then calls the script's `worker_init_fn`, `then`."""
    info: Any = get_worker_info()
    set_worker_seed(info.dataset.base_seed + worker)
    # A script's own code expects to find its dataset here, not laststep's wrapper.
    object.__setattr__(info, "dataset", info.dataset.settings.dataset)
    if then is not None:
        with seeded(info.seed):
            then(worker)


def belongs_to_a_loader(dataset: Any) -> bool:
    """Returns whether `dataset` is the wrapper that a Loader gives to its inner DataLoader."""
    return isinstance(getattr(dataset, "__dict__", {}).get("settings"), LoaderSettings)
