"""Defines a position in a streaming dataset, and undoes what reading does to such a dataset."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from laststep.errors import UsageError
from laststep.torch._sources import dataset_state
from laststep.torch._sources.dataset_state import Snapshot
from laststep.torch._sources.lanes import Lane


@dataclass(frozen=True, eq=False)
class Cursor:
    """A position in a streaming dataset, made of the position in each DataLoader worker's copy."""

    lanes: tuple[Lane, ...]
    turn: int = 0
    """The index of the DataLoader worker that gives the next batch."""
    padded: int = 0
    """How many batches this rank has repeated, since its stream ended before another rank's."""
    kept: Mapping[str, Any] | None = None
    """The dataset's random states and counters at the start of the epoch."""
    kept_at_end: Mapping[str, Any] | None = None
    """The dataset's random states and counters at the stream's end, if it has been reached."""
    token: object = field(default_factory=object)
    """A unique object for this position, to tell whether this process's dataset stands here."""

    @property
    def batches(self) -> int:
        """The number of batches that have been read in the epoch."""
        return sum(times for lane in self.lanes for _, times in lane.reads)


class InProcessPass:
    """Tracks what one iteration does to a streaming dataset, so that the changes can be undone.

    It is for a dataset that the training process reads itself, with no DataLoader workers. `cursor`
    is where the iteration starts, and `was_live` says whether the dataset was already there. `peek`
    is an earlier iteration from that position, whose first batch this one has to repeat.
    """

    def __init__(
        self, dataset: Any, cursor: Cursor, was_live: bool, peek: InProcessPass | None
    ) -> None:
        self.cursor, self.was_live = cursor, was_live
        self._snapshot = Snapshot(dataset)
        self._closed: tuple[Callable[[], None], set[dataset_state.Path]] | None = None
        self._first: Any = None
        self._expected: Any = peek._first if peek else None

    def check_first_batch(self, cursor: Cursor) -> None:
        """Raises `UsageError` if an earlier `iter()` has used up the stream's first samples.

        That shows when two iterators from the same position give different first batches. `cursor`
        is the position after a batch, and holds that batch's checksum.
        """
        if self._first is None:
            self._first = cursor.lanes[0].digests[-1]
            if self._expected not in (None, self._first):
                raise UsageError(
                    "an earlier iter() has used up this stream's first samples, since the dataset "
                    "holds an iterator or an open file: create that in its __iter__"
                )

    def close(self) -> None:
        """Marks the iteration as ended, so that `undo` keeps later changes to the dataset."""
        self._closed = self._closed or (self._snapshot.undo(), self._snapshot.changed_values())

    def undo(self) -> None:
        """Puts the dataset back as it was before this iteration."""
        (self._closed[0] if self._closed else self._snapshot.undo())()

    def changed_values(self) -> set[dataset_state.Path]:
        """Returns the paths of the dataset's attributes that this iteration has changed.

        An example is an attribute in which the dataset counts its epochs.
        """
        return self._closed[1] if self._closed else self._snapshot.changed_values()
