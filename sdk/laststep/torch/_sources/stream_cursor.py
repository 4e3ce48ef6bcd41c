"""Defines a position in a stream, and tracks what reading does to the dataset object."""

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
    """A position in a streaming dataset, made of the position in each DataLoader worker's lane."""

    lanes: tuple[Lane, ...]
    turn: int = 0
    """The index of the lane that gives the next batch."""
    padded: int = 0
    """How many batches this rank has repeated, since its stream ended before another rank's."""
    kept: Mapping[str, Any] | None = None
    """The dataset's generators and counters at the start of the epoch."""
    kept_at_end: Mapping[str, Any] | None = None
    """The generators and counters at the stream's end, which a resume does not read again."""
    token: object = field(default_factory=object)
    """An object whose identity shows whether this process's dataset was read just this far."""

    @property
    def batches(self) -> int:
        """The number of batches that have been read in the epoch."""
        return sum(times for lane in self.lanes for _, times in lane.reads)


class InProcessPass:
    """Tracks a pass that reads the dataset in the training process, so that it can be undone.

    `was_live` says whether the dataset already stood at `cursor`, and `peek` is an earlier pass
    from the same position.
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
        """Raises `UsageError` if this pass starts with other samples than the earlier peek did."""
        if self._first is None:
            self._first = cursor.lanes[0].digests[-1]
            if self._expected not in (None, self._first):
                raise UsageError(
                    "an earlier iter() has used up this stream's first samples, since the dataset "
                    "holds an iterator or an open file: create that in its __iter__"
                )

    def close(self) -> None:
        """Ends the pass, so that later changes to the dataset count as the script's own."""
        self._closed = self._closed or (self._snapshot.undo(), self._snapshot.changed_values())

    def undo(self) -> None:
        """Puts the dataset back as it was before the pass."""
        (self._closed[0] if self._closed else self._snapshot.undo())()

    def changed_values(self) -> set[dataset_state.Path]:
        """Returns the paths of the dataset's counters that the pass has changed."""
        return self._closed[1] if self._closed else self._snapshot.changed_values()
