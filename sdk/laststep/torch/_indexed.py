"""Batches from a dataset with a length and indices.

An epoch is one order of all samples, and the position is how many of them the whole job has used.
Neither depends on the number of ranks or of loader workers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Dataset

from laststep.torch._batches import Settings, set_worker_seed
from laststep.torch._mesh import DataParallel
from laststep.torch._random import derive, seeded

_Request = tuple[int, int, Any]
"""The epoch, the batch's seed, and a `Settings.part` of the step's indices."""


def step_size(left: int, batch_size: int, world_size: int, drop_last: bool) -> int:
    """How many of the samples that are left the next step takes, over all ranks."""
    full = batch_size * world_size
    if drop_last:
        return full if left >= full else 0
    if full < left < full + world_size and left >= 2 * world_size:
        # Leave enough for the last step to give every rank a sample of its own.
        return left - world_size
    return min(left, full)


class Indexed:
    def __init__(self, settings: Settings, shuffle: bool, ranks: DataParallel) -> None:
        self._ranks = ranks
        self._settings = settings
        self._shuffle = shuffle
        self._epoch = 0
        self._used = 0
        self._fetcher = _Fetcher(settings)
        self._loader = settings.data_loader(self._fetcher, sampler=_Requests(self))
        if not len(settings.dataset):
            raise ValueError("a dataset of 0 samples gives no batch")

    def batch_count(self) -> int:
        full = self._settings.full_step(self._ranks.rank_and_size()[1])
        size = len(self._settings.dataset)
        return size // full if self._settings.drop_last else -(-size // full)

    def at_end(self) -> bool:
        return not self._step_size(self._used)

    def rewind(self) -> None:
        self._used = 0

    def position(self) -> dict[str, Any]:
        return {"used": self._used, **self._order_settings()}

    def seek(self, position: Mapping[str, Any]) -> None:
        if position["used"]:  # its length may depend on the epoch
            self._settings.announce(position["epoch"])
        for key, now in self._order_settings().items():
            if position["used"] and position[key] != now:
                raise ValueError(
                    f"the Loader cannot go on in the middle of an epoch: its {key} was "
                    f"{position[key]} in the checkpoint, and is {now} now"
                )
        self._used = position["used"]

    def batches(self, epoch: int) -> Iterator[Any]:
        self._epoch = epoch
        self._fetcher.base_seed = self._settings.base_seed(epoch, self._ranks.rank_and_size()[0])
        self._settings.announce(epoch)
        self._require_batches()
        for batch in self._loader:
            self._used += self._step_size(self._used)
            yield batch

    def requests(self) -> Iterator[_Request]:
        """For each batch that is still to come."""
        rank, world_size = self._ranks.rank_and_size()
        seed, epoch, used = self._settings.seed, self._epoch, self._used
        order = None
        if self._shuffle:
            generator = torch.Generator().manual_seed(derive(seed, epoch))
            order = torch.randperm(len(self._settings.dataset), generator=generator, device="cpu")
        while size := self._step_size(used):
            span = range(used, used + size)
            indices = list(span) if order is None else order[span.start : span.stop].tolist()
            yield (
                epoch,
                derive(seed, epoch, used, rank),
                self._settings.part(indices, rank, world_size),
            )
            used += size

    def _step_size(self, used: int) -> int:
        settings = self._settings
        left = max(0, len(settings.dataset) - used)
        if settings.global_batch_size:  # the same steps at any world size
            return step_size(left, settings.global_batch_size, 1, settings.drop_last)
        return step_size(
            left, settings.batch_size, self._ranks.rank_and_size()[1], settings.drop_last
        )

    def _order_settings(self) -> dict[str, Any]:
        seed = self._settings.seed if self._shuffle else None
        return {"length": len(self._settings.dataset), "shuffle": self._shuffle, "seed": seed}

    def _require_batches(self) -> None:
        if not self.batch_count():
            settings = self._settings
            each = f"{settings.batch_size} on each of {self._ranks.rank_and_size()[1]} ranks"
            raise ValueError(
                f"a dataset of {len(settings.dataset)} samples gives no batch of "
                f"{settings.global_batch_size or each}"
            )


class _Requests:
    def __init__(self, source: Indexed) -> None:
        self._source = source

    def __iter__(self) -> Iterator[_Request]:
        return self._source.requests()


class _Fetcher(Dataset[Any]):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.base_seed = 0
        self._epoch: int | None = None

    def __getitem__(self, request: _Request) -> Any:
        epoch, seed, part = request
        if epoch != self._epoch and torch.utils.data.get_worker_info():
            # A persistent worker's copy of the dataset is from the first epoch.
            self._epoch = epoch
            self.settings.announce(epoch)
        # The batch's own, since after a resume another worker may be the one to fetch it.
        set_worker_seed(seed)
        with seeded(seed):
            return self.settings.batch(part, self._samples)

    def _samples(self, indices: list[int]) -> Any:
        dataset = self.settings.dataset
        if fetch_all := getattr(dataset, "__getitems__", None):
            return fetch_all(indices)
        return [dataset[index] for index in indices]
