"""Makes a data loader that the script has built itself an item of a `State`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from laststep._runtime import current_job
from laststep.torch._introspection import heap
from laststep.torch._loop.feed import Feed
from laststep.torch._loop.passes import Position
from laststep.torch._loop.tracker import PassTracker
from laststep.torch._sources.dataset_state import has_state, stream_parts
from laststep.torch._sources.script_loaders.mosaic import is_mosaic
from laststep.torch._sources.script_loaders.parts import inner_loader
from laststep.torch._sources.script_loaders.reader import Batches, Failure, Place
from laststep.torch._sources.script_loaders.source import ScriptLoaderSource
from laststep.torch._sources.settings import ReadMode
from laststep.torch._sources.tracked_loader import can_track

adapted: weakref.WeakSet[ScriptLoader] = weakref.WeakSet()
"""The adapters of the script's own data loaders in this process."""


def adapt(name: str, value: Any) -> ScriptLoader | None:
    """Returns the adapter for a data loader, or `None` for a value that needs no adapter.

    Raises `TypeError` for a data loader whose position cannot be restored.
    """
    if known := next((each for each in adapted if each.loader is value), None):
        return known
    if (inner := inner_loader(value)) is None:
        return None
    is_stateful = heap.is_a(inner, "StatefulDataLoader")
    if has_state(inner) and not (is_stateful or is_mosaic(inner.dataset)):
        return None  # a subclass that saves its own position
    if not (is_stateful or can_track(inner)):
        raise TypeError(
            f"{name} is a DataLoader with an iterator of its own, which cannot tell or restore its "
            "position: use a plain DataLoader, or give it state_dict() and load_state_dict()"
        )
    if inner.num_workers > 1 and not getattr(inner, "in_order", True):
        raise TypeError(f"{name} has in_order=False, so it cannot be resumed: leave that out")
    parts = stream_parts(inner.dataset) if isinstance(inner.dataset, IterableDataset) else {}
    if any(is_mosaic(part) and (path or inner is not value) for path, part in parts.items()):
        raise TypeError(
            f"{name} wraps a StreamingDataset, which then cannot start at its position: give that "
            "dataset, or a subclass of it, to a DataLoader, and do not prepare or wrap that loader"
        )
    return ScriptLoader(name, value)


class ScriptLoader:
    """Follows the script's loop over its own data loader, and saves and restores its position.

    The loader becomes an instance of a subclass of its own class, since Python looks `__iter__` up
    in the class. That subclass also has the property `epoch`, as a `Loader` does.
    """

    def __init__(self, name: str, loader: Any) -> None:
        self.loader = loader
        self.inner: Any = inner_loader(loader)
        """The DataLoader that does the loading."""
        self.source = ScriptLoaderSource(name, loader, loader.__iter__)
        self.tracker = PassTracker(self.source)
        self._loads = 0
        self._patch()
        adapted.add(self)

    def _patch(self) -> None:
        """Has `iter(loader)` call this adapter."""
        kind = type(self.loader)

        def iterate(loader: Any) -> Any:
            # A copy of the loader, as each method of a WebLoader makes, has this class too.
            return self._iterate() if loader is self.loader else kind.__iter__(loader)

        members: dict[str, Any] = {"__iter__": iterate, "__module__": kind.__module__}
        if not hasattr(self.loader, "epoch"):
            members["epoch"] = property(lambda _: self.tracker.epoch())
        # Not an assignment, since Accelerate's loaders have a property of that name.
        vars(object)["__class__"].__set__(self.loader, type(kind.__name__, (kind,), members))

    def on_join(self) -> None:
        """Starts to track which batches the training steps use."""
        self.tracker.on_join()
        current_job.after_join(self._after_join)

    def _after_join(self) -> None:
        """Lets a script that makes checkpoints of its own too go on calling `state_dict()`.

        torchdata's method works only with torchdata's iterators.
        """
        if heap.is_a(self.inner, "StatefulDataLoader") and not self.source.uses_own_state:
            vars(self.loader).update(
                state_dict=self.state_dict, load_state_dict=self.load_state_dict
            )

    def _iterate(self) -> Iterator[Any]:
        """Returns the iterator that the script gets from `iter(loader)`."""
        if (registered := self.tracker.register()) is None:
            return map(_raise_failure, (batch for batch, _ in self.source.begin(aside=True)))
        # A DataLoader draws its seed in iter(), and other draws may come before the first next().
        begun: list[Batches] = [] if registered[1].start.cursor else [self.source.begin()]
        read = functools.partial(self._read, begun, self._loads)
        batches = Feed(read, self.tracker, lambda batch, _: batch).follow(*registered)
        return map(_raise_failure, batches)

    def _read(
        self, begun: list[Batches], loads: int, epoch: int, place: Place | None, mode: ReadMode
    ) -> Generator[tuple[Any, Place], None, None]:
        """Yields the batches that `iter()` has `begun`, unless a position was loaded since."""
        if begun and loads == self._loads:
            yield from begun.pop()
        else:
            begun.clear()
            yield from self.source.read(epoch, place, mode)

    def state_dict(self) -> dict[str, Any]:
        """Describes the position after the last batch that the training steps have used."""
        position, script = self.tracker.describe()
        return {"epoch": position.epoch, **self.source.describe(position.cursor), "script": script}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `iter()` continue from `state`. Raises `ValueError` if it does not fit."""
        place = self.source.seek(state)
        self._loads += 1
        position = Position(state.get("epoch", 0), place, place.used if place else 0)
        self.tracker.restart(position, state.get("script", {}))


def _raise_failure(batch: Any) -> Any:
    """Returns `batch`, or raises the error that loading it has raised."""
    if isinstance(batch, Failure):
        raise batch.error
    return batch
