"""A data loader that knows its position."""

from __future__ import annotations

import inspect
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from laststep import resume_check
from laststep.batching import positive
from laststep.torch._batches import Settings
from laststep.torch._globalbatch import GlobalBatch
from laststep.torch._indexed import Indexed
from laststep.torch._mesh import DataParallel
from laststep.torch._streams import Streamed

_REFUSED = {
    "sampler": "Loader shards and shuffles by itself: use shuffle= and seed=",
    "batch_sampler": "Loader forms the batches itself: use batch_size=",
    "generator": "use seed=",
}


class Loader:
    """Batches of this rank's share of `dataset`, resumable after any batch and at any world size.

    One `iter()` yields the rest of the current epoch, and the epoch ends when that runs out. So
    after a resume just behind an epoch's last batch the first `iter()` is empty, and the code that
    follows the inner loop runs exactly once.

    `batch_size` is per rank. `presharded` says that a streaming dataset yields only this rank's
    samples. Other keywords go to `torch.utils.data.DataLoader`.

    With `global_batch_size`, a step takes the same samples at any world size. It comes as a
    `GlobalBatch` of micro-batches, each of at most `batch_size`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        *,
        presharded: bool = False,
        global_batch_size: int | None = None,
        mesh: Any = None,
        data_parallel: Any = None,
        **dataloader_kwargs: Any,
    ) -> None:
        self.batch_size = positive(batch_size, "batch_size")
        self._ranks = DataParallel(mesh, data_parallel)
        self.global_batch_size = None
        if global_batch_size is not None:
            self.global_batch_size = positive(global_batch_size, "global_batch_size")
            _require_shareable(self.global_batch_size, presharded, 1)
        for keyword, advice in _REFUSED.items():
            if dataloader_kwargs.pop(keyword, None) is not None:
                raise TypeError(f"Loader takes no {keyword}; {advice}")
        if not dataloader_kwargs.get("in_order", True):
            raise ValueError("with in_order=False no position can be saved: leave it out")
        self.dataset = dataset
        collate = dataloader_kwargs.pop("collate_fn", None) or default_collate
        settings = Settings(
            dataset,
            self.batch_size,
            operator.index(seed),
            drop_last,
            collate,
            dataloader_kwargs,
            self.global_batch_size,
        )
        self._source: Indexed | Streamed
        if isinstance(dataset, IterableDataset):
            if shuffle:
                raise ValueError("a streaming dataset has to shuffle itself: leave shuffle out")
            self._source = Streamed(settings, presharded, self._ranks)
        else:
            if presharded:
                raise ValueError("presharded is for streaming datasets: pass the whole dataset")
            self._source = Indexed(settings, bool(shuffle), self._ranks)
        self._epoch = 0
        self._current: object | None = None
        self._batches: Callable[[], Any] = lambda: None

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self._epoch

    def on_join(self) -> None:
        """Check what depends on the number of data-parallel ranks. `State` calls this."""
        self._require_shareable()

    def _require_shareable(self) -> None:
        if self.global_batch_size:
            _require_shareable(self.global_batch_size, False, self._ranks.rank_and_size()[1])

    def __len__(self) -> int:
        """Batches on each rank in a whole epoch."""
        return self._source.batch_count()

    def __iter__(self) -> Iterator[Any]:
        self._require_shareable()
        if self._current is not None and self._source.at_end():
            # The last iterator gave its last batch and was dropped, as `islice` or `zip` do.
            # A stream that ends on a full batch does not know that yet.
            self._next_epoch()
        self._current = token = object()
        batches = self._rest_of_epoch(token)
        self._batches = weakref.ref(batches)
        return batches

    def is_open(self) -> bool:
        """Return whether the script still holds an iterator that has given a batch."""
        batches = self._batches()
        return batches is not None and inspect.getgeneratorstate(batches) == inspect.GEN_SUSPENDED

    def _rest_of_epoch(self, token: object) -> Iterator[Any]:
        self._require_current(token)
        for batch in self._source.batches(self._epoch):
            resume_check.saw_batch(batch)
            yield batch if self.global_batch_size is None else GlobalBatch(*batch)
            self._require_current(token)
        self._next_epoch()

    def _require_current(self, token: object) -> None:
        if self._current is not token:
            raise RuntimeError(
                "this iterator is out of date: a Loader has one position, which a later iter() "
                "or a loaded checkpoint has taken over. Call iter(loader) after laststep.join()."
            )

    def _next_epoch(self) -> None:
        self._epoch += 1
        self._source.rewind()

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, **self._source.position()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.keys() != self.state_dict().keys():
            raise ValueError("the saved position is that of another kind of dataset or loader")
        self._source.seek(state)
        self._epoch = state["epoch"]
        self._current = None


def _require_shareable(global_batch_size: int, presharded: bool, world_size: int) -> None:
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
