"""Saves torchdata's `StatefulDataLoader` in a `State`, and refuses loaders without a position."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.errors import UsageError
from laststep.torch import _random
from laststep.torch._data.stateful_trial import order_checksum, samplers_of, why_unresumable
from laststep.torch._introspection import heap
from laststep.torch._parallel.ranks import rank_and_world_size
from laststep.torch._sources.dataset_state import has_state

_USE_LOADER = "use laststep.torch.Loader(dataset, batch_size, ...) in its place"
_EXTRA = "laststep"

adapted: weakref.WeakSet[StatefulLoader] = weakref.WeakSet()
"""The `StatefulDataLoader` adapters that are items of a State in this process."""


def adapt(name: str, value: Any) -> Any | None:
    """Returns an adapter for a `StatefulDataLoader`, or `None` for a value that needs no adapter.

    Raises `TypeError` for a data loader whose position cannot be restored.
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
    """Wraps torchdata's `StatefulDataLoader`, so that a `State` can save and restore it exactly.

    On its own, that loader draws a new seed when it resumes, which would shift the random numbers
    that training gets. The wrapper also checks that the order of the samples has not changed.
    """

    def __init__(self, name: str, loader: Any) -> None:
        self._name, self.loader = name, loader
        self._loaded: dict[str, Any] | None = None
        """The loaded state, until the next `iter()` continues from it."""
        self._order: int | None = None
        """A checksum of the current epoch's first indices, with which a resume checks the order."""
        adapted.add(self)
        if loader.num_workers > 1 and not getattr(loader, "in_order", True):
            raise TypeError(f"{name} has in_order=False, so it cannot be resumed: leave that out")

    def on_join(self) -> None:
        """Patches the `StatefulDataLoader` so that this wrapper creates its iterators.

        Raises `UsageError` if the script still holds an iterator from before `laststep.join`.
        """
        # One reference is the loader's, and one is the argument.
        if self.loader._iterator is not None and sys.getrefcount(self.loader._iterator) > 2:
            raise UsageError(
                f"the script holds an iterator of {self._name} from before laststep.join(), which "
                "would start its data again after a resume: call iter() after join()"
            )
        vars(self.loader)["_get_iterator"] = self._new_iterator
        current_job.after_join(self._after_join)

    def _after_join(self) -> None:
        """Raises `UsageError` at the run's first start if the loader cannot resume exactly."""
        if self._loaded is None and (fault := why_unresumable(self.loader)):
            raise UsageError(f"{self._name} cannot be resumed, since {fault}: {_USE_LOADER}")

    def _order_now(self) -> int | None:
        """Returns a checksum of the epoch's order, or `None` if the sampler saves its own order."""
        sampler = samplers_of(self.loader)[-1]
        is_own = type(sampler).__module__.startswith("torchdata.") or has_state(sampler)
        is_stream = isinstance(self.loader.dataset, IterableDataset)
        return None if is_own or is_stream else order_checksum(self.loader, 0)

    def _new_iterator(self) -> Any:
        """Creates the `StatefulDataLoader`'s next iterator, in place of its own `_get_iterator`.

        After a resume, it leaves the global random number generators as they are, and reports a
        difference if the sampler now orders the interrupted epoch in another way.
        """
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
        for sampler in samplers_of(self.loader) if finished else ():
            if hasattr(sampler, "next_yielded"):
                sampler.next_yielded = None  # or the next epoch would start at the end
        return iterator

    def _parts(self) -> int:
        """Returns the number of ranks that the loader splits its data between."""
        counts = (getattr(each, "num_replicas", None) for each in samplers_of(self.loader))
        return next(filter(None, counts), rank_and_world_size()[1])

    def state_dict(self) -> dict[str, Any]:
        """Returns the `StatefulDataLoader`'s state, with the facts that a resume checks it against.

        If the loader has no iterator yet, the result is the last loaded state or an empty dict,
        because the loader's own `state_dict` would start an iterator.
        """
        if self.loader._iterator is None:
            return self._loaded or {}
        epochs = [getattr(each, "epoch", None) for each in samplers_of(self.loader)]
        extra = {
            "parts": self._parts(),
            "order": self._order,
            "epochs": [each if type(each) is int else None for each in epochs],
        }
        return {**self.loader.state_dict(), _EXTRA: extra}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `iter()` continue from `state`, saved with the same number of ranks."""
        extra = state.get(_EXTRA, {})
        if extra.get("parts", self._parts()) != self._parts():
            raise ValueError(
                f"{self._name} has a position in one of {extra['parts']} parts of the data, and "
                f"there are {self._parts()} now. Go back to that number of ranks; only "
                "laststep.torch.Loader can change it"
            )
        for sampler, epoch in zip(samplers_of(self.loader), extra.get("epochs", ()), strict=False):
            if epoch is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        self._loaded = dict(state)
        self.loader.load_state_dict({key: state[key] for key in state if key != _EXTRA})
