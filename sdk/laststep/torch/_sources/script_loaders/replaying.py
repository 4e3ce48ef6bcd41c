"""Resumes a data loader that cannot skip, by reading its epoch again with the same draws."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from laststep.errors import UsageError
from laststep.torch._sources.checksums import sample_checksum
from laststep.torch._sources.dataset_state import stream_parts
from laststep.torch._sources.held_generators import DrawLog, HeldGenerators
from laststep.torch._sources.script_loaders.reader import END, Batches, Place, Saved, TrackingReader


@dataclass
class _Epoch:
    """What it takes to read one `iter(loader)` again."""

    start: Saved
    """The loader's state just before `iter()`."""
    generators: HeldGenerators
    draws: DrawLog
    order: int | None = None
    """A checksum of the first batch."""

    def describe(self) -> Saved:
        """Returns the state of any place in this epoch, apart from its number of batches."""
        held = {path: one for path, one in self.generators.capture().items() if path[0] == "/"}
        return {
            "start": self.start,
            "draws": self.draws.describe(),
            "order": self.order,
            "held": held,
        }


class ReplayingReader(TrackingReader):
    """Reads a stream, or a wrapper that may regroup or hold back its DataLoader's batches.

    The result is exact whatever lies in between, such as a shuffle buffer.
    """

    kind = "replaying"

    def __init__(self, name: str, loader: Any, iterate: Callable[[], Iterator[Any]]) -> None:
        super().__init__(name, loader, iterate)
        self._parts = stream_parts(loader)
        self._counters_as_built = self._counters()

    def _counters(self) -> dict[tuple[str, str], int]:
        """Returns the integers in the wrapper and its stages, such as their counts of epochs."""
        return {
            (path, name): value
            for path, part in self._parts.items()
            for name, value in vars(part).items()
            if type(value) is int
        }

    def describe(self) -> Saved:
        """Returns the state between two epochs."""
        changed = dict(self._counters().items() - self._counters_as_built.items())
        return {**super().describe(), "counters": changed}

    def restore(self, saved: Saved) -> None:
        """Restores the state between two epochs, from a result of `describe`."""
        for (path, name), value in (self._counters_as_built | saved["counters"]).items():
            if path in self._parts:
                vars(self._parts[path])[name] = value
        super().restore(saved)

    def begin(self) -> Batches:
        """Calls `iter(loader)` at once, and returns its batches, each with the place after it."""
        epoch, earlier = self._new_epoch(self.describe(), None), self._tracked.current
        return self._rest(epoch, epoch.draws.call(self._iterate), 0, earlier)

    def resume(self, saved: Saved, used: int) -> Batches:
        """Yields the rest of an epoch of which `used` batches were used, from a place's state."""
        yield from self._rest(*self._read_again(saved, used), used, None)

    def leave(self, saved: Saved, used: int) -> None:
        """Leaves the loader as the saved run would have, had it left its epoch at that place."""
        # The log has one call for iter(), and one for each batch that was used or prefetched.
        self._read_again(saved, used, ahead=saved["draws"]["calls"] - 1 - used)

    def _new_epoch(self, start: Saved, draws: Saved | None) -> _Epoch:
        self._between_epochs = None
        generators = HeldGenerators({"loader": self._loader}, with_globals=True)
        return _Epoch(start, generators, DrawLog(generators, draws))

    def _read_again(self, saved: Saved, used: int, ahead: int = 0) -> tuple[_Epoch, Iterator[Any]]:
        """Reads the saved epoch's first `used` batches and up to `ahead` more, and drops them."""
        self.restore(saved["start"])
        epoch = self._new_epoch(saved["start"], saved["draws"])
        batches, count = epoch.draws.call(self._iterate), 0

        def discard() -> None:
            nonlocal count
            if (batch := next(batches, END)) is not END:
                epoch.order = epoch.order if count else sample_checksum(batch)
                count += 1

        with self._prepared.not_synchronizing():
            epoch.draws.repeat(discard, used + ahead)
        if count < used:
            raise ValueError(
                f"{self._name} ended after {count} batches, but the checkpoint is at batch {used}: "
                "restore the data, or start a new run under another checkpoint.path"
            )
        if epoch.order != saved["order"]:
            self._report_other_order()
        epoch.generators.restore(saved["held"])
        return epoch, batches

    def _rest(self, epoch: _Epoch, batches: Iterator[Any], used: int, earlier: Any) -> Batches:
        """Yields the rest of `batches` with their places, and logs the random states that it takes.

        `earlier` is the DataLoader's last iteration before this epoch.
        """
        fetch = functools.partial(next, batches, END)
        while (batch := epoch.draws.call(fetch)) is not END:
            if not used:
                epoch.order = sample_checksum(batch)
                self._require_new_iteration(earlier)
            used += 1
            yield batch, Place(used, epoch.describe)

    def _require_new_iteration(self, earlier: Any) -> None:
        """Raises `UsageError` if the loader has begun an epoch without starting its DataLoader."""
        if self._tracked.current is earlier:
            raise UsageError(
                f"{self._name} keeps one iterator from epoch to epoch, so a resume cannot start at "
                "its position: use a plain DataLoader with persistent_workers=True"
            )
