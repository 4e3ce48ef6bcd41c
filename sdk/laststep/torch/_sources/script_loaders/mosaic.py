"""Resumes a DataLoader over MosaicML's `StreamingDataset`, which can start at any sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from laststep.torch._parallel.ranks import rank_and_world_size
from laststep.torch._sources.script_loaders.parts import BATCH_SIZE, RANKS
from laststep.torch._sources.script_loaders.reader import Saved
from laststep.torch._sources.script_loaders.skipping import SkippingReader


def is_mosaic(dataset: Any) -> bool:
    """Returns whether `dataset` is a `StreamingDataset` of MosaicML, and not of another library."""
    return any(kind.__module__ == "streaming.base.dataset" for kind in type(dataset).__mro__)


class MosaicReader(SkippingReader):
    """Reads a `DataLoader` or `StreamingDataLoader` whose dataset is a `StreamingDataset`.

    That dataset counts its epochs in memory that a node's ranks share, and those ranks start each
    epoch together. So it can be neither read for a trial nor read again.
    """

    kind = "mosaic"

    def __init__(self, name: str, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        super().__init__(name, loader, iterate)
        self._dataset = loader.dataset
        self._tracked.is_stream = False

    def describe(self) -> Saved:
        """Returns the state between two epochs."""
        return {**super().describe(), "next_epoch": self._dataset.next_epoch}

    def restore(self, saved: Saved) -> None:
        """Restores the state between two epochs, from a result of `describe`."""
        super().restore(saved)
        self._dataset.next_epoch = saved["next_epoch"]

    def follows(self, before: Saved, now: Saved) -> bool:
        """Returns whether the global batch and `num_workers` are the same, as the order needs."""
        sizes = {each[RANKS] * (each[BATCH_SIZE] or 1) for each in (before, now)}
        return len(sizes) == 1 and before["num_workers"] == now["num_workers"]

    def _skippable(self, used: int) -> int:
        """Returns the number of batches in the workers' whole rounds before the last used batch.

        The dataset gives its first batch to worker 0, and only from there does each batch go to the
        worker, and get the random numbers, that it would have. It refuses to start at its end.
        """
        workers = max(self._inner.num_workers, 1)
        return int((used - 1) // workers * workers)

    def _prepare(self, saved: Saved, used: int) -> int:
        skipped = super()._prepare(saved, used)
        replicas = rank_and_world_size()[1] // (self._dataset.replication or 1)
        samples = skipped * replicas * (self._inner.batch_size or self._dataset.batch_size)
        self._dataset.next_epoch = saved["dataset"]["epoch"]
        self._dataset.load_state_dict({**saved["dataset"], "sample_in_epoch": samples})
        return skipped

    def _describe_epoch(self) -> Saved:
        # Once for each epoch, since after a load each call opens the shared memory anew.
        return {**super()._describe_epoch(), "dataset": self._dataset.state_dict(0, True)}
