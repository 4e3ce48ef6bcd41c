"""Finds a data loader that the script trains on and has not added to its `State`."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from laststep._runtime import current_job
from laststep.errors import UsageError
from laststep.torch._data import loader as _loader
from laststep.torch._data import other_loaders
from laststep.torch._introspection import heap
from laststep.torch._sources.settings import belongs_to_a_loader
from laststep.torch._sources.tracked_loader import owner_of

_OR_EXCLUDE = "If the script restores its position itself, call state.exclude(loader) before join()"
_MADE_BEFORE_THE_STATE = (
    "the steps use an iterator from before the State was built, which would start its data again "
    "after a resume: call iter(loader) after laststep.join()"
)


class UnsavedLoaders:
    """Refuses a script whose training batches come from a data loader that is not saved.

    Build it at `join`, and call `check` at the end of the attempt's first step. A loader is taken
    to feed the steps if one of its iterators has advanced since `join` and is still open. PyTorch
    keeps no list of its iterators, so they are found on the heap.
    """

    def __init__(self, is_saved: Callable[[object], bool]) -> None:
        self._is_saved = is_saved
        self._drawn: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """How many batches each iterator or Loader had yielded at `join`."""
        self._drawn.update({each: each._num_yielded for each in _iterators()})
        self._drawn.update({loader: tracker.drawn for loader, tracker in _loader.own_loaders()})
        self._drawn.update({each: each.tracker.drawn for each in other_loaders.adapted})

    def check(self) -> None:
        """Raises `UsageError` if the first step has trained on a data loader that is not saved.

        It also has each saved Loader check that a resume could continue the script's loop over it.
        """
        adapted = [each for each in other_loaders.adapted if self._is_saved(each)]
        saved_datasets = [each.inner.dataset for each in adapted]
        for adapter in adapted:
            adapter.tracker.check_first_step()
        for loader, tracker in _loader.own_loaders():
            if self._is_saved(loader):
                saved_datasets.append(loader.dataset)
                tracker.check_first_step()
            # A later attempt may begin with a step that evaluates. `SideLoaders` saves that Loader.
            elif (
                not current_job.step()
                and tracker.is_open()
                and tracker.drawn > self._drawn.get(loader, 0)
            ):
                raise UsageError(
                    "a Loader feeds the steps and is not in the State, so a resume would start "
                    f"its data again: add it, as in State(..., data=loader). {_OR_EXCLUDE}"
                )
        iterators = [each for each in _iterators() if self._has_advanced(each)]
        loaders = heap.instances((DataLoader,)) if iterators else []
        for at in range(len(iterators)):
            owners = [each for each in loaders if _is_made_by(iterators[at], each)]
            # A loader with persistent workers keeps its iterator when the script has dropped it.
            kept = sum(vars(each).get("_iterator") is iterators[at] for each in owners)
            is_held = sys.getrefcount(iterators[at]) > 2 + kept
            if not is_held:
                continue
            if mine := [each for each in adapted if _is_made_by(iterators[at], each.inner)]:
                if not any(each.tracker.drawn > self._drawn.get(each, 0) for each in mine):
                    raise UsageError(_MADE_BEFORE_THE_STATE)
            elif not self._is_restored(iterators[at], owners, saved_datasets):
                raise UsageError(
                    f"a {type(owners[0]).__name__ if owners else 'DataLoader'} feeds the steps and "
                    "is not in the State, so a resume would start its data again: add it, as in "
                    f"State(..., data=loader). {_OR_EXCLUDE}"
                )

    def _has_advanced(self, iterator: Any) -> bool:
        """Returns whether a DataLoader's iterator has yielded since `join`, and is not used up."""
        if belongs_to_a_loader(iterator._dataset) or iterator._num_yielded == self._drawn.get(
            iterator, 0
        ):
            return False
        fetcher = getattr(iterator, "_dataset_fetcher", None)
        if getattr(iterator, "_shutdown", False) or getattr(fetcher, "ended", False):
            return False
        try:
            return bool(iterator._num_yielded < len(iterator))
        except TypeError:  # a stream has no length
            return True

    def _is_restored(self, iterator: Any, owners: list[Any], saved_datasets: list[Any]) -> bool:
        """Returns whether the State holds the loader, sampler or dataset of a DataLoader iterator.

        `owners` are the DataLoaders that the iterator may belong to. A dataset in `saved_datasets`
        does not count, since it is saved as part of another loader.
        """
        # Accelerate's loaders are not of DataLoader's type, and hold the one that does the work.
        wrappers = [
            each
            for each in _accelerate_loaders()
            if any(vars(each).get("base_dataloader") is owner for owner in owners)
        ]
        parts = [*owners, *wrappers]
        if not any(iterator._dataset is each for each in saved_datasets):
            # A tensor or a list in the State has no position.
            has_position = not isinstance(iterator._dataset, dict | list) and not hasattr(
                iterator._dataset, "shape"
            )
            parts += [iterator._dataset] * has_position
        sampler = iterator._index_sampler
        while sampler is not None and not any(sampler is each for each in parts):
            parts.append(sampler)
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
        return any(map(self._is_saved, parts))


def _iterators() -> list[Any]:
    """Returns every DataLoader iterator in the process."""
    found = heap.instances((_BaseDataLoaderIter,))
    return [each for each in found if hasattr(each, "_num_yielded")]


def _accelerate_loaders() -> list[Any]:
    """Returns every data loader in the process that Accelerate has prepared."""
    kind = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderAdapter", None)
    return heap.instances((kind,)) if kind else []


def _is_made_by(iterator: Any, loader: Any) -> bool:
    """Returns whether a DataLoader iterator belongs to `loader`, judging by its sampler."""
    if owner_of(iterator) is loader:
        return True
    attributes = vars(loader)
    samplers = (attributes.get("sampler"), attributes.get("batch_sampler"))
    return any(each is iterator._index_sampler for each in samplers)
