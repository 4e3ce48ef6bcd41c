"""What indexed and streaming datasets share: settings, and the DataLoader that does the work."""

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
"""Options that read a copy of the dataset, in a process that has generators of its own."""


@dataclass(frozen=True)
class ReadMode:
    """How a pass is to be read."""

    aside: bool = False
    """Another pass is under way, and must not be disturbed."""
    threaded: bool = False
    """It runs beside the training thread, whose draws seeding the global generators would upset."""
    is_training_loop: bool = False
    """It looks like the training loop, which the other ranks will start too."""
    feeds_steps: Callable[[], bool] = bool
    """Returns whether the pass is known by now to feed the steps."""


@dataclass(frozen=True)
class LoaderSettings:
    dataset: Any
    batch_size: int
    seed: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    options: dict[str, Any]
    global_batch_size: int | None = None
    _last_epoch: list[int] = field(default_factory=list)

    def full_step(self, world_size: int) -> int:
        """How many samples a step takes, over all ranks."""
        return self.global_batch_size or self.batch_size * world_size

    def part(self, step: list[Any], rank: int, world_size: int) -> Any:
        """A rank's share of a step: a list, or the step's size and lists with their weights."""
        if self.global_batch_size is None:
            return rank_part(step, rank, world_size)
        batches = micro_batches(len(step), self.batch_size, rank, world_size)
        return len(step), [([step[at] for at in each.positions], each.weight) for each in batches]

    def batch(self, part: Any, load: Callable[[list[Any]], Any] = list) -> Any:
        """A `part`, with each list loaded and collated."""
        if self.global_batch_size is None:
            return self.collate(load(part))
        size, lists = part
        return size, [(self.collate(load(each)), weight) for each, weight in lists]

    def data_loader(self, batches: Any, **overrides: Any) -> DataLoader[Any]:
        """Runs `batches`, a dataset whose elements are whole batches, in the loader workers.

        It has these `settings`, and the `base_seed` for workers that start now.
        """
        options = self.options | overrides
        options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
        # Without a generator of its own, each iter() would draw from the global one.
        generator = torch.Generator().manual_seed(self.seed)
        return DataLoader(batches, None, collate_fn=_unchanged, generator=generator, **options)

    def base_seed(self, epoch: int, rank: int | None) -> int:
        """A worker's seed is this plus its id: datasets subtract the id to shuffle alike."""
        return derive(self.seed, epoch, rank, "workers") >> 2

    def set_epoch(self, epoch: int, again: bool = True) -> None:
        """Tell the dataset the epoch; without `again`, only if it was last told another."""
        if hasattr(self.dataset, "set_epoch") and (again or self._last_epoch != [epoch]):
            self._last_epoch[:] = [epoch]
            self.dataset.set_epoch(epoch)


def rank_part(samples: list[Any], rank: int, world_size: int) -> list[Any]:
    """A rank's part of one step's samples. If there are too few to go round, some are repeated."""
    return samples[rank::world_size] or [samples[rank % len(samples)]]


def set_worker_seed(seed: int) -> None:
    """What `get_worker_info().seed` gives from now on. Like torch's own, it fits an int64."""
    if info := get_worker_info():
        object.__setattr__(info, "seed", seed % 2**63)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    info: Any = get_worker_info()
    set_worker_seed(info.dataset.base_seed + worker)
    # A script's own code expects to find its dataset here, not our wrapper.
    object.__setattr__(info, "dataset", info.dataset.settings.dataset)
    if then is not None:
        with seeded(info.seed):
            then(worker)


def belongs_to_a_loader(dataset: Any) -> bool:
    """Return whether `dataset` belongs to a DataLoader that a Loader runs."""
    return isinstance(getattr(dataset, "__dict__", {}).get("settings"), LoaderSettings)
