"""Defines what the ways of resuming a script's data loader have in common."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.torch._introspection.heap import is_a
from laststep.torch._sources.script_loaders.parts import inner_loader
from laststep.torch._sources.script_loaders.prepared import Prepared
from laststep.torch._sources.tracked_loader import TrackedLoader

END: Any = object()
Saved = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Place:
    """A position in the middle of an epoch. Between epochs, the position is `None`."""

    used: int
    """How many of the epoch's batches lie before this position."""
    describe: Callable[[], Saved]
    """A function that returns the state from which a resume continues here."""


@dataclass(frozen=True)
class Failure:
    """Takes the place of a batch whose loading has raised `error`.

    A script may catch that error and ask for the next batch, and raising it would end a generator.
    """

    error: Exception


def batch_or_failure(batches: Iterator[Any]) -> Any:
    """Returns the next of `batches`, a `Failure` if loading it raises, or `END` after the last."""
    try:
        return next(batches, END)
    except Exception as error:
        return Failure(error)


Batches = Iterator[tuple[Any, Place]]


class Reader(abc.ABC):
    """Iterates over a script's data loader, and continues one of its epochs in a new process.

    `name` is the loader's name in the State, and `iterate` is its own, unpatched `__iter__`.
    """

    kind: ClassVar[str]
    """The name under which a checkpoint records the reader."""

    def __init__(self, name: str, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        self._name, self._loader, self._iterate = name, loader, iterate
        self._inner: Any = inner_loader(loader)

    @abc.abstractmethod
    def begin(self) -> Batches:
        """Calls `iter(loader)` at once, and returns its batches, each with the place after it."""

    @abc.abstractmethod
    def resume(self, saved: Saved, used: int) -> Batches:
        """Yields the rest of an epoch of which `used` batches were used, from a place's state."""

    @abc.abstractmethod
    def leave(self, saved: Saved, used: int) -> None:
        """Leaves the loader as the saved run would have, had it left its epoch at that place."""

    @abc.abstractmethod
    def describe(self) -> Saved:
        """Returns the state between two epochs."""

    @abc.abstractmethod
    def restore(self, saved: Saved) -> None:
        """Restores the state between two epochs, from a result of `describe`."""

    def follows(self, before: Saved, now: Saved) -> bool:
        """Returns whether an epoch can go on after this change of the loader's `batching_of`."""
        return before == now

    def resized(self, saved: Saved) -> Saved:
        """Returns a saved state without what cannot carry over to another number of ranks."""
        return saved


class TrackingReader(Reader):
    """A reader that follows the random states of the DataLoader with a `TrackedLoader`."""

    def __init__(self, name: str, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        super().__init__(name, loader, iterate)
        inner, running = self._inner, self._inner._iterator
        self._tracked = TrackedLoader(inner, whole=True)
        self._prepared = Prepared(loader)
        self._between_epochs: Saved | None = None
        """The DataLoader's state since its last epoch, which is too slow to find at each step."""
        # torchdata's state_dict() starts an iterator, which the next iter() then takes.
        is_unused = vars(inner).get("_initial_iter_for_state_dict", False)
        if running is not None and (is_unused or inner.persistent_workers):
            self._tracked.continue_after(running, reused=not is_unused)
        if is_a(inner, "StatefulDataLoader"):
            inner._initial_iter_for_state_dict = False
            if inner is not loader:
                inner.state_dict = dict  # Accelerate asks at every batch, and only keeps the result

    def describe(self) -> Saved:
        """Returns the state between two epochs."""
        self._between_epochs = self._between_epochs or self._tracked.describe(None)
        loader = self._tracked.refresh(self._between_epochs)
        return {"loader": loader, "prepared": self._prepared.describe()}

    def restore(self, saved: Saved) -> None:
        """Restores the state between two epochs, from a result of `describe`."""
        self._between_epochs = None
        self._tracked.resume(saved["loader"])
        self._prepared.restore(saved["prepared"])

    def resized(self, saved: Saved) -> Saved:
        """Returns a saved state without the workers' states and the samplers' lists of indices.

        Each belongs to one of the old ranks.
        """
        loader = saved["loader"]
        counters = {key: one for key, one in loader["attributes"].items() if type(one) is int}
        afresh = {"attributes": counters, "seed": None, "reused": False, "first_states": ()}
        return {**saved, "loader": {**loader, **afresh}}

    def _report_other_order(self) -> None:
        """Reports that a resumed epoch does not begin as it did before the checkpoint."""
        findings.note_difference(
            self._name,
            current_job.step() or 0,
            "it gives another order than before the checkpoint, so this epoch misses some samples "
            "and repeats others. Its data has changed, or its seed has changed or is not set",
        )
