"""Defines `Loader`, the data loader whose position a checkpoint can hold."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from laststep.batching import positive
from laststep.torch._data import accelerate, other_loaders
from laststep.torch._data.global_batch import GlobalBatch
from laststep.torch._introspection import script
from laststep.torch._loop.feed import Feed
from laststep.torch._loop.passes import Position
from laststep.torch._loop.tracker import PassTracker
from laststep.torch._parallel.mesh import DataParallel
from laststep.torch._sources.indexed import IndexedSource
from laststep.torch._sources.sampled_order import SampledOrder
from laststep.torch._sources.script_loaders.mosaic import is_mosaic
from laststep.torch._sources.settings import LoaderSettings
from laststep.torch._sources.streamed import StreamedSource


class Loader:
    """A data loader that resumes after any batch, also with another number of ranks.

    It replaces `DataLoader` and `DistributedSampler` together: each data-parallel rank gets its
    own share of the dataset, in the same number of batches. Make it an item of the `State`, so that
    its position is saved.

    Each `iter()` whose batches are trained on is one epoch. The first `iter()` after a resume
    yields the rest of the interrupted epoch. Right after an epoch's last batch that rest is empty,
    so the code that follows the inner loop runs exactly once. An `iter()` that feeds no training
    step, such as `next(iter(loader))`, leaves the position as it is.

    Each batch is loaded with seeds that follow from `seed` and the batch's position, so random
    augmentations repeat after a resume. If the dataset has a `set_epoch` method, it is called.

    Args:
        dataset: A dataset with a length and indices, or an `IterableDataset`. The latter shuffles
            itself and splits itself between DataLoader workers, as for any `DataLoader`.
        batch_size: The number of samples in a batch on each data-parallel rank. With
            `global_batch_size`, it is the largest size of a micro-batch.
        shuffle: Whether each epoch has a new random order. An `IterableDataset` cannot have it.
        seed: The seed of the order and of the augmentations. It must be the same on all ranks.
        drop_last: Whether to drop the samples at an epoch's end that do not fill a whole step.
        sampler: The indices of an epoch over all ranks, which the Loader shares out. It is read
            once for each epoch, with seeded generators and after its `set_epoch`. One with a
            `num_replicas` above 1, such as a `DistributedSampler`, counts as `presharded`.
        batch_sampler: The same for lists of indices, in place of `batch_size`. In each step, each
            rank takes one list.
        presharded: Whether an `IterableDataset` or a sampler already yields only this rank's
            samples. The ranks compare their samples to check this.
        global_batch_size: The number of samples in a step over all ranks, whatever the world size.
            If it is set, the Loader yields one `GlobalBatch` of micro-batches for each step.
        mesh: The job's whole `DeviceMesh`, whose dimension names say which ranks are data parallel.
        data_parallel: The mesh or process group of the ranks that take different samples. With
            neither this nor `mesh`, the Loader follows the `State`.
        **dataloader_kwargs: Further arguments of `torch.utils.data.DataLoader`, such as
            `num_workers`, `collate_fn` and `pin_memory`.

    Attributes:
        dataset: The dataset that was passed in.
        batch_size: The number of samples in a batch on each data-parallel rank, or `None` with a
            `batch_sampler`.
        global_batch_size: The number of samples in a step over all ranks, or `None` if not set.

    Raises:
        TypeError: `generator` is given, both or neither of `batch_size` and `batch_sampler` are, or
            both `mesh` and `data_parallel` are.
        ValueError: The dataset is empty, a size is not positive, `in_order=False` is given, or
            `shuffle`, `presharded` or `global_batch_size` does not suit the dataset or sampler.
        UsageError: `mesh` or `data_parallel` does not tell which ranks are data parallel.

    Example:
        ```python
        loader = laststep.torch.Loader(dataset, batch_size=32, shuffle=True, num_workers=4)
        job = laststep.join(laststep.torch.State(model=model, optimizer=optimizer, data=loader))
        for epoch in range(loader.epoch, 10):
            for batch in loader:
                train(batch)
                job.advance()
        job.finish()
        ```
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        *,
        sampler: Any = None,
        batch_sampler: Any = None,
        presharded: bool = False,
        global_batch_size: int | None = None,
        mesh: Any = None,
        data_parallel: Any = None,
        **dataloader_kwargs: Any,
    ) -> None:
        if (batch_size is None) == (batch_sampler is None):
            raise TypeError("a Loader takes either batch_size or batch_sampler")
        self.batch_size = None if batch_size is None else positive(batch_size, "batch_size")
        sampled = _sampled_order(dataset, sampler, batch_sampler, shuffle, presharded)
        self._ranks = DataParallel(mesh, data_parallel)
        self.global_batch_size = None
        if global_batch_size is not None:
            self.global_batch_size = positive(global_batch_size, "global_batch_size")
            if sampled and (sampled.by_rank or sampled.yields_batches):
                raise ValueError(
                    "global_batch_size needs one order of samples for all ranks, so it cannot go "
                    "with a batch_sampler or a sampler that is split by rank"
                )
            _require_shareable(self.global_batch_size, presharded, 1)
        if dataloader_kwargs.pop("generator", None) is not None:
            raise TypeError(
                "Loader takes no generator; it seeds its order and its batches itself, so pass "
                "seed= instead"
            )
        if is_mosaic(dataset):
            raise TypeError(
                "a StreamingDataset splits and resumes itself: give it to a DataLoader, and that "
                "to the State"
            )
        if not dataloader_kwargs.get("in_order", True):
            raise ValueError("with in_order=False no position can be saved: leave it out")
        self.dataset = dataset
        collate = dataloader_kwargs.pop("collate_fn", None) or default_collate
        settings = LoaderSettings(
            dataset,
            self.batch_size or 1,  # a step takes one of a batch sampler's items for each rank
            operator.index(seed),
            drop_last,
            collate,
            dataloader_kwargs,
            self.global_batch_size,
        )
        self._source: IndexedSource | StreamedSource
        if isinstance(dataset, IterableDataset):
            if shuffle:
                raise ValueError("a streaming dataset has to shuffle itself: leave shuffle out")
            self._source = StreamedSource(settings, presharded, self._ranks)
        else:
            if presharded and not sampled:
                raise ValueError("presharded is for streams and samplers: pass the whole dataset")
            self._source = IndexedSource(settings, bool(shuffle), self._ranks, sampled)
        self._tracker = PassTracker(self._source)
        self._accelerator: accelerate.AccelerateHooks | None = None
        accelerate.watch_prepare()
        self._site = script.site(script.stack()[:2])
        """A number for the line that built this Loader, by which a resume recognizes it."""
        _all[next(_serials)] = self
        if listener := _on_build():
            listener()

    @property
    def epoch(self) -> int:
        """The number of the current epoch, counted from 0.

        Start the loop over epochs at this number, so that a resume continues in the right epoch.
        """
        return self._tracker.epoch()

    def on_join(self) -> None:
        """Starts to track which batches the training steps have used.

        A `State` calls this method during `laststep.join`, before it loads a checkpoint.
        """
        self._require_shareable()
        self._tracker.on_join()

    def _require_shareable(self) -> None:
        """Raises `ValueError` if there are more data-parallel ranks than `global_batch_size`."""
        if self.global_batch_size:
            _require_shareable(self.global_batch_size, False, self._ranks.rank_and_size()[1])

    def __len__(self) -> int:
        """Returns the number of batches that each rank gets in a whole epoch.

        Raises:
            TypeError: The dataset is an `IterableDataset` without a length.
        """
        return self._source.batch_count()

    def batches_left(self) -> int | None:
        """Counts the batches of the current epoch that the steps have not used yet.

        Returns:
            The number of batches left on each rank, or `None` for an `IterableDataset`.
        """
        if isinstance(self._source, StreamedSource):
            return None
        return self._source.batches_left(self._tracker.used().cursor)

    def __iter__(self) -> Iterator[Any]:
        """Returns an iterator over the next epoch, or over the rest of an interrupted epoch.

        Raises:
            ValueError: There are more data-parallel ranks than `global_batch_size`.
        """
        self._require_shareable()
        batches = Feed(self._source.read, self._tracker, self._finish).iterate()
        return batches if self._accelerator is None else self._accelerator.follow(batches)

    def _finish(self, batch: Any, position: Position) -> Any:
        """Returns a loaded batch in the form in which the script gets it.

        If Accelerate has prepared the Loader, the batch goes to the accelerator's device. With a
        `global_batch_size`, it is wrapped in a `GlobalBatch`.
        """
        if self._accelerator is not None:
            batch = self._accelerator.finish(batch, self._source.at_end(position.cursor))
        return batch if self.global_batch_size is None else GlobalBatch(*batch)

    def _prepare_for(self, accelerator: Any) -> None:
        """Has this Loader move its batches to `accelerator`'s device and signal each epoch's end.

        The patched `Accelerator.prepare` calls this method when the script passes it a Loader.
        """
        self._accelerator = accelerate.AccelerateHooks(
            accelerator, isinstance(self._source, StreamedSource)
        )

    def state_dict(self) -> dict[str, Any]:
        """Describes the position after the last batch that the training steps have used.

        A `State` calls this method. Batches that were only prefetched do not count as used.

        Returns:
            The position as plain data, for `load_state_dict`.
        """
        return self._state_at(*self._tracker.describe())

    def _side_state(self) -> dict[str, Any]:
        """Returns the position to save for a Loader outside the State, such as one for validation.

        It takes the place of `state_dict`, which counts only batches that were trained on.
        """
        return self._state_at(self._tracker.next_start(), {})

    def _state_at(self, position: Position, script: dict[str, Any]) -> dict[str, Any]:
        """Converts `position` to the dict that a checkpoint stores and `load_state_dict` takes.

        `script` is stored with it, and holds facts about the script's loop over this Loader, such
        as the count of an `enumerate`.
        """
        more = {"batches": position.batches, "script": script}
        return {"epoch": position.epoch, **self._source.describe(position.cursor), **more}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `iter()` continue from a saved position.

        Args:
            state: A position that `state_dict` returned.

        Raises:
            ValueError: The position does not fit this Loader. In the middle of an epoch, the
                dataset's length, `shuffle`, `seed` and the sampler's order must not change, nor a
                stream's `num_workers`, nor the number of ranks between which a stream or a sampler
                is split.
        """
        cursor = self._source.seek(state)
        position = Position(state["epoch"], cursor, state.get("batches", 0))
        self._tracker.restart(position, state.get("script", {}))


_all: weakref.WeakValueDictionary[int, Loader] = weakref.WeakValueDictionary()
_serials = itertools.count()
_on_build: Callable[[], Callable[[], None] | None] = lambda: None  # noqa: E731


def live_loaders() -> list[tuple[Any, PassTracker]]:
    """Returns all live Loaders and adapted data loaders, each with its `PassTracker`."""
    return [*own_loaders(), *((each.loader, each.tracker) for each in other_loaders.adapted)]


def own_loaders() -> list[tuple[Loader, PassTracker]]:
    """Returns all live Loaders, oldest first, each with the `PassTracker` of its iterators."""
    return [(loader, loader._tracker) for loader in list(_all.values())]


def end_epoch(loader: Loader) -> None:
    """Moves a Loader on to its next epoch, unless it is at the start of an epoch."""
    loader._tracker.end_epoch()


def call_on_new_loader(method: Callable[[], None]) -> None:
    """Has `method` called whenever a Loader is built, in place of any earlier listener.

    The method is held weakly, so the calls end when its object is gone.
    """
    global _on_build
    _on_build = weakref.WeakMethod(method)


def _sampled_order(
    dataset: Any, sampler: Any, batch_sampler: Any, shuffle: bool, presharded: bool
) -> SampledOrder | None:
    """Returns the order that a Loader's sampler or batch sampler gives, if it has one."""
    given = [each for each in (sampler, batch_sampler) if each is not None]
    if not given:
        return None
    if len(given) + bool(shuffle) + isinstance(dataset, IterableDataset) > 1:
        raise ValueError(
            "sampler, batch_sampler, shuffle and an IterableDataset each decide the order: use one"
        )
    return SampledOrder(given[0], batch_sampler is not None, presharded, len(dataset))


def _require_shareable(global_batch_size: int, presharded: bool, world_size: int) -> None:
    """Raises `ValueError` if the ranks cannot split a global batch of this size between them."""
    if presharded:
        raise ValueError(
            "a presharded stream gives other samples at another world size, so it can have no "
            "global_batch_size: see laststep.batching.accumulation_steps"
        )
    if world_size > global_batch_size:
        raise ValueError(
            f"{world_size} ranks cannot share a global batch of {global_batch_size}: "
            "raise global_batch_size, or lower spec.workers"
        )
