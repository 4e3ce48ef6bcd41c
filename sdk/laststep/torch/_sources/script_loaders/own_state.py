"""Resumes torchdata's `StatefulDataLoader` from its own `state_dict`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

from laststep.torch import _random
from laststep.torch._sources.script_loaders.parts import samplers_of
from laststep.torch._sources.script_loaders.reader import Batches, Place, Reader, Saved


class OwnStateReader(Reader):
    """Reads a `StatefulDataLoader` whose dataset saves its own position.

    On its own, that loader draws a new seed when it resumes, which would shift the random numbers
    that training gets.
    """

    kind = "own state"

    def begin(self) -> Batches:
        """Calls `iter(loader)` at once, and returns its batches, each with the place after it."""
        return self._with_places(self._iterate(), 0)

    def resume(self, saved: Saved, used: int) -> Batches:
        """Yields the rest of an epoch of which `used` batches were used, from a place's state."""
        self._loader.load_state_dict(copy.deepcopy(saved))
        with _random.seeded(0):
            batches = self._iterate()
        yield from self._with_places(batches, used)

    def leave(self, saved: Saved, used: int) -> None:
        """Leaves the loader as the saved run would have, had it left its epoch at that place."""
        self.restore(saved)

    def describe(self) -> Saved:
        """Returns the state between two epochs."""
        # Without an iterator, the loader's state_dict() would start one.
        return {} if self._loader._iterator is None else copy.deepcopy(self._loader.state_dict())

    def restore(self, saved: Saved) -> None:
        """Gives the loader the iterator that it had, so that its next `iter()` follows that one."""
        if not saved:
            return
        self._loader.load_state_dict(copy.deepcopy(saved))
        with _random.seeded(0):
            self._loader._iterator = self._loader._get_iterator()
        for sampler in samplers_of(self._loader):
            if hasattr(sampler, "next_yielded"):
                sampler.next_yielded = None  # or the next epoch would start where that one ended

    def _with_places(self, batches: Iterator[Any], used: int) -> Batches:
        for batch in batches:
            used += 1
            yield batch, Place(used, functools.partial(dict, self.describe()))
