"""Gives the batches of a script's own data loader to the code that follows the script's loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from laststep.errors import UsageError
from laststep.torch import _random
from laststep.torch._introspection.heap import is_a
from laststep.torch._sources.dataset_state import has_state
from laststep.torch._sources.script_loaders import trials
from laststep.torch._sources.script_loaders.mosaic import MosaicReader, is_mosaic
from laststep.torch._sources.script_loaders.own_state import OwnStateReader
from laststep.torch._sources.script_loaders.parts import (
    RANKS,
    batching_of,
    inner_loader,
    samplers_of,
)
from laststep.torch._sources.script_loaders.reader import Batches, Place, Reader, Saved
from laststep.torch._sources.script_loaders.replaying import ReplayingReader
from laststep.torch._sources.script_loaders.skipping import SkippingReader
from laststep.torch._sources.settings import ReadMode

_ONE_FOR_ONE = {
    ("torch", "DataLoader.__iter__"),
    ("torchdata", "StatefulDataLoader.__iter__"),
    ("accelerate", "DataLoaderShard.__iter__"),
}
"""The methods that yield each batch of their DataLoader, in its order, with their packages."""
_NEW_RUN = "or start a new run under another checkpoint.path"


class ScriptLoaderSource:
    """Yields the batches of a script's data loader, each with the `Place` to resume from.

    The loader keeps its own state, so a new epoch is just `iterate()`, its unpatched `__iter__`. A
    loaded state waits until training needs it, so that a look at the data before the training loop
    gets the same batches at every start.
    """

    first = None
    """The position between two epochs."""

    def __init__(self, name: str, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        self._name, self._loader, self._iterate = name, loader, iterate
        self._inner: Any = inner_loader(loader)
        self._batching = batching_of(self._inner)
        self._chosen: Reader | None = None
        self._pending: Saved | None = None
        """The loaded position, until the loader has been moved there."""
        self._loaded = False

    @property
    def _reader(self) -> Reader:
        """The reader that suits the loader, which is chosen when it is first needed."""
        if self._chosen is None:
            kind = OwnStateReader if self._saves_itself() else self._tracking_kind()
            self._chosen = kind(self._name, self._loader, self._iterate)
        return self._chosen

    @property
    def uses_own_state(self) -> bool:
        """Whether the loader's own iterators and `state_dict` are in use."""
        return isinstance(self._reader, OwnStateReader)

    def _saves_itself(self) -> bool:
        """Returns whether this is a `StatefulDataLoader` whose dataset has a whole state."""
        if not is_a(self._loader, "StatefulDataLoader") or is_mosaic(self._inner.dataset):
            return False
        if isinstance(self._loader.dataset, IterableDataset):
            return trials.has_whole_state(self._loader)
        return has_state(self._loader.dataset)

    def _tracking_kind(self) -> type[Reader]:
        """Returns the quickest reader that is exact without the loader's own `state_dict`."""
        if is_mosaic(self._inner.dataset):
            return MosaicReader
        method: Any = self._iterate
        is_known = (method.__module__.partition(".")[0], method.__qualname__) in _ONE_FOR_ONE
        is_stream = isinstance(self._inner.dataset, IterableDataset)
        is_direct = is_known and not is_stream and not getattr(self._loader, "skip_batches", 0)
        return SkippingReader if is_direct else ReplayingReader

    def after_join(self) -> None:
        """Raises `UsageError` at a run's first start if a resume could not read a stream again."""
        is_pipeline = isinstance(self._loader, IterableDataset)
        stream = self._loader if is_pipeline else self._inner.dataset
        if self._loaded or not isinstance(self._reader, ReplayingReader):
            return
        iterate = self._iterate if is_pipeline else functools.partial(iter, stream)
        is_stream = isinstance(stream, IterableDataset)
        if is_stream and not trials.is_repeatable(stream, iterate, self._inner):
            raise UsageError(
                f"the stream of {self._name} gives other samples each time that it is read, so a "
                "resume could not find its position. Give each shuffle a seed; in WebDataset, use "
                "detshuffle() and ResampledShards(deterministic=True)"
            )

    def loop_starts(self) -> None:
        """Restores a state from between two epochs, before the script's `set_epoch` changes it."""
        if self._pending and not self._pending["used"]:
            self._reader.restore(self._pending["state"])
            self._pending = None

    def at_end(self, place: Place | None) -> bool:
        """Returns whether the epoch is known to have no more batches."""
        if place is None or isinstance(self._inner.dataset, IterableDataset):
            return False
        try:
            with _random.seeded(0):  # a sampler may shuffle to count its batches
                return place.used >= len(self._loader)
        except TypeError:
            return False

    def next_epoch(self, epoch: int, place: Place | None, ran_out: bool) -> None:
        """Returns the position between two epochs, which is always `None`."""

    def describe(self, place: Place | None) -> dict[str, Any]:
        """Returns a position as a checkpoint stores it."""
        if place is not None:
            state = place.describe()
        elif self._pending and not self._pending["used"]:
            state = self._pending["state"]
        elif self._chosen is None:
            return {"reader": None}
        else:
            self._settle()
            state = self._reader.describe()
        used = place.used if place else 0
        return {"reader": self._reader.kind, "used": used, "state": state, "with": self._batching}

    def seek(self, position: Saved) -> Place | None:
        """Takes a position from a checkpoint, to which training will move the loader.

        Raises `ValueError` if the position does not fit the loader or the number of ranks.
        """
        if "reader" not in position:
            position = self._from_own_state(position)
        if position["reader"] is None:
            return None
        if self._chosen is None:
            is_own = position["reader"] == OwnStateReader.kind
            fits = is_own and is_a(self._loader, "StatefulDataLoader")
            kind = OwnStateReader if fits else self._tracking_kind()
            self._chosen = kind(self._name, self._loader, self._iterate)
        if position["reader"] != self._reader.kind:
            raise self._other_kind_error()
        before, state, used = position["with"], position["state"], position["used"]
        if (used or (state and self.uses_own_state)) and not self._reader.follows(
            before, self._batching
        ):
            raise self._changed_error(before)
        if before[RANKS] != self._batching[RANKS]:
            state = self._reader.resized(state)
        self._pending = {"used": used, "state": state, "epochs": self._epochs()}
        self._loaded = True
        return Place(used, functools.partial(dict, state)) if used else None

    def _from_own_state(self, state: Saved) -> Saved:
        """Converts a `StatefulDataLoader`'s bare `state_dict`, which the first release saved."""
        if "epoch" in state or not is_a(self._loader, "StatefulDataLoader"):
            raise self._other_kind_error()
        in_workers = state.get("_snapshot", {}).get("_snapshot_step", 0)
        used = state.get("_num_yielded", in_workers + state.get("_steps_since_snapshot", 0))
        used = 0 if state.get("_iterator_finished") else used
        return {"reader": OwnStateReader.kind, "used": used, "state": state, "with": self._batching}

    def _other_kind_error(self) -> ValueError:
        return ValueError(
            f"the saved position of {self._name} is that of another kind of dataset or loader: go "
            f"back to the one that was saved, {_NEW_RUN}"
        )

    def _changed_error(self, before: Saved) -> ValueError:
        key = next(key for key, now in self._batching.items() if before.get(key) != now)
        return ValueError(
            f"{self._name} cannot go on from its position in the data: {key} was {before.get(key)} "
            f"in the checkpoint, and is {self._batching[key]} now. Undo that change, {_NEW_RUN}. A "
            "laststep.torch.Loader can change its batch size and its number of ranks at any step"
        )

    def _settle(self) -> None:
        """Moves the loader to the end of the loaded position's epoch, if training has passed it."""
        pending, self._pending = self._pending, None
        if pending and pending["used"]:
            self._reader.leave(pending["state"], pending["used"])
        elif pending:
            # If the loop's start was not seen, the script has already called set_epoch().
            set_since = [each for each in self._epochs() if each not in pending["epochs"]]
            self._reader.restore(pending["state"])
            for at, epoch in set_since:
                samplers_of(self._inner)[at].epoch = epoch

    def _epochs(self) -> list[tuple[int, int]]:
        """Returns the depth and the epoch of each of the loader's samplers that has an epoch."""
        epochs = (getattr(each, "epoch", None) for each in samplers_of(self._inner))
        return [(at, epoch) for at, epoch in enumerate(epochs) if type(epoch) is int]

    def begin(self, aside: bool = False) -> Batches:
        """Calls `iter(loader)` for a new epoch. With `aside`, a loaded position goes on waiting."""
        if not aside:
            self._settle()
        return self._reader.begin()

    def read(
        self, epoch: int, place: Place | None, mode: ReadMode
    ) -> Generator[tuple[Any, Place], None, None]:
        """Yields a new epoch, or the rest of one from a loaded `place`."""
        if place is None:
            yield from self.begin(mode.aside)
        else:
            self._pending = None
            yield from self._reader.resume(place.describe(), place.used)
