"""Which ranks are data parallel."""

from __future__ import annotations

from typing import Any

from laststep.torch._ranks import rank_and_world_size


class DataParallel:
    """A loader's place among the ranks that get different samples."""

    def __init__(self, mesh: Any = None, group: Any = None) -> None:
        self._mesh, self._group = mesh, group

    def rank_and_size(self) -> tuple[int, int]:
        """Return this rank's index among the data-parallel ranks, and their number."""
        return rank_and_world_size()
