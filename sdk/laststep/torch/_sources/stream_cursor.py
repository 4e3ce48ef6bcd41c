"""A position in a stream, and what reading up to it has done to the dataset object."""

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
    """A position in a stream."""

    lanes: tuple[Lane, ...]
    turn: int = 0
    padded: int = 0
    """How many batches this rank has repeated, since its stream ended before another rank's."""
    kept: Mapping[str, Any] | None = None
    """The dataset's generators and counters at the start of the epoch."""
    kept_at_end: Mapping[str, Any] | None = None
    """The same once the stream has ended, since a resume does not read an ended stream again."""
    token: object = field(default_factory=object)
    """Tells whether this process's dataset object has itself been read just this far."""

    @property
    def batches(self) -> int:
        """How many batches of the epoch have been read."""
        return sum(times for lane in self.lanes for _, times in lane.reads)


class InProcessPass:
    """A pass that reads the dataset object of this process, and what it has done to that object."""

    def __init__(
        self, dataset: Any, cursor: Cursor, was_live: bool, peek: InProcessPass | None
    ) -> None:
        self.cursor, self.was_live = cursor, was_live
        self._snapshot = Snapshot(dataset)
        self._closed: tuple[Callable[[], None], set[dataset_state.Path]] | None = None
        self._first: Any = None
        self._expected: Any = peek._first if peek else None

    def check_first_batch(self, cursor: Cursor) -> None:
        """Raise if this pass does not start where an earlier look at the same position did."""
        if self._first is None:
            self._first = cursor.lanes[0].digests[-1]
            if self._expected not in (None, self._first):
                raise UsageError(
                    "a look at this stream has used up its first samples, since the dataset holds "
                    "an iterator or an open file: make that in its __iter__"
                )

    def close(self) -> None:
        """Note that later changes to the dataset are the script's."""
        self._closed = self._closed or (self._snapshot.undo(), self._snapshot.changed_values())

    def undo(self) -> None:
        """Put the dataset back as it was before the pass."""
        (self._closed[0] if self._closed else self._snapshot.undo())()

    def changed_values(self) -> set[dataset_state.Path]:
        """Return the paths of the dataset's counters that the pass has changed."""
        return self._closed[1] if self._closed else self._snapshot.changed_values()
