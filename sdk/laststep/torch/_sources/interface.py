"""Describes what the code that follows a script's loop needs from a source of batches."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, Protocol

from laststep.torch._sources.settings import ReadMode

Read = Callable[[int, Any, ReadMode], Generator[tuple[Any, Any], None, None]]
"""A function that yields an epoch's batches from a cursor on, each with the cursor after it."""


class Source(Protocol):
    """A source of batches, whose positions within an epoch are cursors of its own kind."""

    @property
    def first(self) -> Any:
        """The cursor at the start of the first epoch."""

    def after_join(self) -> None:
        """Checks that the data is usable, once `laststep.join` has loaded any checkpoint."""

    def loop_starts(self) -> None:
        """Notes that the script has finished its set-up code and is entering its training loop."""

    def at_end(self, cursor: Any, /) -> bool:
        """Returns whether the epoch is known to have no more batches."""

    def next_epoch(self, epoch: int, cursor: Any, ran_out: bool, /) -> Any:
        """Returns the cursor at the start of the epoch after `epoch`, which ended at `cursor`."""
