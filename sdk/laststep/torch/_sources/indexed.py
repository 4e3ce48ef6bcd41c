"""Reads batches from a dataset with a length and indices.

An epoch is one order of all samples, and the position is how many of them the whole job has used.
Neither depends on the number of ranks or of DataLoader workers.
"""

from __future__ import annotations

import functools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Dataset

from laststep.torch._parallel.mesh import DataParallel
from laststep.torch._random import derive, seeded
from laststep.torch._sources.sampled_order import SampledOrder, checksum
from laststep.torch._sources.seeding import DatasetGenerators
from laststep.torch._sources.settings import (
    ONE_FORKED_WORKER,
    LoaderSettings,
    ReadMode,
    set_worker_seed,
)

_Request = tuple[int, int, Any]
"""An order to load one batch: the epoch, the batch's seed, and this rank's sample indices."""


def step_size(left: int, batch_size: int, world_size: int, drop_last: bool) -> int:
    """Returns how many of the `left` samples of an epoch the next step takes over all ranks."""
    full = batch_size * world_size
    if drop_last:
        return full if left >= full else 0
    if full < left < full + world_size and left >= 2 * world_size:
        # Leave enough for the last step to give every rank a sample of its own.
        return left - world_size
    return min(left, full)


class IndexedSource:
    """Yields a Loader's batches from a dataset with indices.

    Its cursor is the number of the epoch's samples that all ranks together have used. With a
    batch sampler it counts batches, and with a sampler that is split by rank only this rank's.
    """

    first = 0
    """The position at the start of an epoch, where no samples have been used."""

    def __init__(
        self,
        settings: LoaderSettings,
        shuffle: bool,
        ranks: DataParallel,
        sampled: SampledOrder | None = None,
    ) -> None:
        self._settings, self._shuffle, self._ranks = settings, shuffle, ranks
        self._sampled, self._by_rank = sampled, bool(sampled and sampled.by_rank)
        self._checked: tuple[int, int] | None = None
        self._epoch = 0
        """The epoch that was last read or loaded. A sampler may give each epoch another length."""
        self._idle = [self._data_loader()]
        """At most one DataLoader that no iterator is using, kept for its persistent workers."""
        if not len(settings.dataset):
            raise ValueError(
                "a dataset of 0 samples gives no batch: check its path and any filters"
            )

    def _data_loader(self, **options: Any) -> Any:
        return self._settings.data_loader(_Fetcher(self._settings), sampler=_Requests(), **options)

    def _share(self) -> tuple[int, int]:
        """Returns which part of each step's samples this rank takes, and the number of parts."""
        return (0, 1) if self._by_rank else self._ranks.rank_and_size()

    def _sampled_order(self, epoch: int) -> list[Any]:
        """Returns the sampler's order for `epoch`."""
        assert self._sampled is not None
        rank = self._ranks.rank_and_size()[0] if self._by_rank else None
        return self._sampled.of(derive(self._settings.seed, rank), epoch)

    def _length(self) -> int:
        """Returns the number of samples in the epoch, or that of a batch sampler's batches."""
        return len(self._sampled_order(self._epoch) if self._sampled else self._settings.dataset)

    def after_join(self) -> None:
        """Raises `ValueError` if the dataset is too small for one step on this number of ranks."""
        self._require_batches()

    def loop_starts(self) -> None:
        """Does nothing, since the script's set-up code cannot disturb a loaded position."""

    def batch_count(self) -> int:
        """Returns the number of batches in a whole epoch."""
        return self.batches_left(0)

    def batches_left(self, used: int) -> int:
        """Returns the number of batches in the rest of the epoch."""
        full = self._settings.full_step(self._share()[1])
        left = max(0, self._length() - used)
        return left // full if self._settings.drop_last else -(-left // full)

    def at_end(self, used: int) -> bool:
        """Returns whether the epoch has no more batches."""
        return not self._step_size(used)

    def next_epoch(self, epoch: int, used: int, ran_out: bool) -> int:
        """Returns the position at which the next epoch starts, which is always sample 0.

        The arguments matter only to the same method of `StreamedSource`.
        """
        return 0

    def describe(self, used: int) -> dict[str, Any]:
        """Returns the position for a checkpoint, where `used` samples of the epoch have been used.

        It includes the dataset's length, `shuffle` and `seed`, which a resume checks for changes.
        """
        return {"used": used, **self._order_settings()}

    def seek(self, position: Mapping[str, Any]) -> int:
        """Returns how many of the epoch's samples were used at a position from a checkpoint.

        Raises `ValueError` if the position is within an epoch whose order has since changed.
        """
        if "used" not in position:
            raise ValueError(
                "the saved position is that of another kind of dataset or loader: go back to the "
                "dataset that was saved, or start a new run under another checkpoint.path"
            )
        self._epoch = position["epoch"]
        if not position["used"]:
            return 0
        self._settings.set_epoch(self._epoch)  # its length may depend on the epoch
        for key, now in self._order_settings().items():
            if position.get(key) != now:
                raise ValueError(
                    f"the Loader cannot go on in the middle of an epoch: its {key} was "
                    f"{position.get(key)} in the checkpoint, and is {now} now. Undo that change, "
                    "or start a new run under another checkpoint.path"
                )
        return int(position["used"])

    def read(self, epoch: int, used: int, mode: ReadMode) -> Generator[tuple[Any, int], None, None]:
        """Yields the rest of an epoch, each batch with the count of samples used after it."""
        self._settings.set_epoch(epoch)
        self._epoch = epoch
        self._require_batches()
        if self._sampled and mode.is_training_loop:
            self._sampled.require_agreement(epoch, self._sampled_order(epoch))
        forks = mode.threaded and not self._settings.options.get("num_workers")
        idle = [] if forks else self._idle
        loader = idle.pop() if idle else self._data_loader(**(ONE_FORKED_WORKER if forks else {}))
        loader.dataset.base_seed = self._settings.base_seed(epoch, self._ranks.rank_and_size()[0])
        loader.sampler.make = functools.partial(self._requests, epoch, used)
        try:
            for batch in loader:
                used += self._step_size(used)
                yield batch, used
                self._settings.set_epoch(epoch, again=False)  # a peek may have changed it
                self._epoch = epoch
        finally:
            loader.sampler.make = None
            idle[:] = idle or [loader]

    def _requests(self, epoch: int, used: int) -> Iterator[_Request]:
        """Yields a request for each batch that is left in `epoch` after its first `used` samples.

        A request has the epoch, the seed to load the batch with, and this rank's sample indices.
        """
        rank, seed, order = self._ranks.rank_and_size()[0], self._settings.seed, None
        sampled = self._sampled_order(epoch) if self._sampled else None
        if self._shuffle:
            generator = torch.Generator().manual_seed(derive(seed, epoch))
            order = torch.randperm(len(self._settings.dataset), generator=generator, device="cpu")
        while size := self._step_size(used):
            span = range(used, used + size)
            if sampled is not None:
                indices = sampled[span.start : span.stop]
            else:
                indices = list(span) if order is None else order[span.start : span.stop].tolist()
            part = self._settings.part(indices, *self._share())
            if self._sampled and self._sampled.yields_batches:
                part = list(part[0])
            yield epoch, derive(seed, epoch, used, rank), part
            used += size

    def _step_size(self, used: int) -> int:
        settings = self._settings
        left = max(0, self._length() - used)
        if settings.global_batch_size:  # the same steps at any world size
            return step_size(left, settings.global_batch_size, 1, settings.drop_last)
        return step_size(left, settings.batch_size, self._share()[1], settings.drop_last)

    def _order_settings(self) -> dict[str, Any]:
        """Returns the settings that decide an epoch's order."""
        sampled = self._sampled
        return {
            "length": len(self._settings.dataset),
            "shuffle": self._shuffle,
            "seed": self._settings.seed if self._shuffle or sampled else None,
            "number of ranks": self._ranks.rank_and_size()[1] if self._by_rank else None,
            "sampler's checksum": sampled and self._checksum(self._epoch),
        }

    def _checksum(self, epoch: int) -> int:
        """Returns a checksum of the sampler's order for `epoch`, which every save asks for."""
        if self._checked is None or self._checked[0] != epoch:
            self._checked = epoch, checksum(self._sampled_order(epoch))
        return self._checked[1]

    def _require_batches(self) -> None:
        if not self.batch_count():
            settings = self._settings
            each = f"{settings.batch_size} on each of {self._ranks.rank_and_size()[1]} ranks"
            raise ValueError(
                f"a dataset of {self._length()} samples gives no batch of "
                f"{settings.global_batch_size or each}: lower the batch size, or set "
                "drop_last=False"
            )


class _Requests:
    """Acts as the sampler of the PyTorch DataLoader inside a Loader.

    It yields one request for each batch: the epoch, a seed and the sample indices. They come from
    the function `make`, which is set anew for each epoch.
    """

    make: Any = None

    def __iter__(self) -> Iterator[_Request]:
        requests: Iterator[_Request] = iter(self.make())
        return requests


class _Fetcher(Dataset[Any]):
    """Wraps the script's dataset for the PyTorch DataLoader inside a Loader.

    Each item is a whole collated batch. It is loaded with the random number generators seeded for
    that batch, so that augmentations repeat after a resume.
    """

    def __init__(self, settings: LoaderSettings) -> None:
        self.settings = settings
        self.base_seed = 0
        self._epoch: int | None = None
        self._generators: DatasetGenerators | None = None

    def __getitem__(self, request: _Request) -> Any:
        epoch, seed, part = request
        if epoch != self._epoch and torch.utils.data.get_worker_info():
            # A persistent worker's copy of the dataset is from the first epoch.
            self._epoch = epoch
            self.settings.set_epoch(epoch)
        # The batch's own, since after a resume another worker may be the one to fetch it.
        set_worker_seed(seed)
        is_first = self._generators is None
        self._generators = self._generators or DatasetGenerators(
            self.settings.dataset, self.settings.collate
        )
        batch = self._fetch(self._generators, seed, part)
        if is_first and self._generators.found_more():
            # A generator that is made on first use has to be seeded for this batch too.
            batch = self._fetch(self._generators, seed, part)
        return batch

    def _fetch(self, generators: DatasetGenerators, seed: int, part: Any) -> Any:
        with seeded(seed), generators.seeded(seed):
            return self.settings.batch(part, self._samples)

    def _samples(self, indices: list[int]) -> Any:
        dataset = self.settings.dataset
        if fetch_all := getattr(dataset, "__getitems__", None):
            return fetch_all(indices)
        return [dataset[index] for index in indices]
