"""Resumes a DataLoader over a dataset with indices, without loading the samples that it skips."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from laststep.torch._sources.script_loaders.reader import (
    END,
    Batches,
    Failure,
    Place,
    Saved,
    TrackingReader,
    batch_or_failure,
)
from laststep.torch._sources.tracked_loader import Pass


class SkippingReader(TrackingReader):
    """Reads a loader that yields its DataLoader's batches one for one, perhaps a little later."""

    kind = "skipping"

    def begin(self) -> Batches:
        """Calls `iter(loader)` at once, and returns its batches, each with the place after it."""
        self._between_epochs = None
        return self._open(0)

    def resume(self, saved: Saved, used: int) -> Batches:
        """Yields the rest of an epoch of which `used` batches were used, from a place's state."""
        skipped = self._prepare(saved, used)
        with self._prepared.not_synchronizing():
            batches = self._open(skipped)
            first = list(itertools.islice(batches, used - skipped, used - skipped + 1))
        if self._tracked.current and self._tracked.current.order != saved["order"]:
            self._report_other_order()
        if first:
            yield first.pop()
            yield from batches
        else:
            self._prepared.count_empty_epoch()

    def leave(self, saved: Saved, used: int) -> None:
        """Leaves the loader as the saved run would have, had it left its epoch at that place."""
        skipped = self._prepare(saved, used)
        batches = DataLoader.__iter__(self._inner)
        assert self._tracked.current is not None
        self._tracked.current.skip_used()
        for _ in range(saved["loaded"] - skipped):
            batch_or_failure(batches)

    def _prepare(self, saved: Saved, used: int) -> int:
        """Makes the next `iter()` skip batches that were used, and returns how many it skips."""
        self._between_epochs, skipped = None, self._skippable(used)
        self._tracked.resume(saved["loader"], skipped)
        self._prepared.restore(saved["prepared"])
        return skipped

    def _skippable(self, used: int) -> int:
        """Returns how many of an epoch's `used` first batches a resume does not load again."""
        return used

    def _open(self, skipped: int) -> Batches:
        """Calls `iter(loader)`, which skips `skipped` batches, and returns the rest with places."""
        earlier, batches = self._tracked.current, self._iterate()
        # A wrapper may call iter() on its DataLoader only when it is asked for a batch.
        current = None if self._tracked.current is earlier else self._tracked.current
        return self._with_places(batches, skipped, current)

    def _with_places(self, batches: Iterator[Any], used: int, current: Pass | None) -> Batches:
        """Yields each of `batches`, which the iteration `current` loads, with its place."""
        fixed = None
        while (batch := batch_or_failure(batches)) is not END:
            used, current = used + 1, current or self._tracked.current
            if isinstance(batch, Failure) and (current is None or current.batches < used):
                raise batch.error  # the loader itself has failed, and not one batch
            fixed = fixed or self._describe_epoch()
            yield batch, Place(used, functools.partial(self._describe_place, current, used, fixed))

    def _describe_epoch(self) -> Saved:
        """Returns the part of a place's state that is the same throughout the current epoch."""
        return {"prepared": self._prepared.describe()}

    def _describe_place(self, current: Any, used: int, fixed: Saved) -> Saved:
        loader = self._tracked.describe_pass(current, self._skippable(used))
        return {**fixed, "loader": loader, "order": current.order, "loaded": current.batches}
