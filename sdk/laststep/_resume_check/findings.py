"""What this process has found to differ between a resumed run and the run that it continues.

Each finding is logged, and travels in the rank's status to the sidecar and on to the job's status.
"""

from __future__ import annotations

import logging
import operator
import threading
from collections.abc import Callable

from laststep_common.protocol import messages
from laststep_common.protocol.merging import distinct_edits, earliest_differences
from laststep_common.protocol.messages import Difference, Edit

log = logging.getLogger("laststep")


class Findings:
    """The findings of one process. Any thread may add to them or read them."""

    def __init__(self) -> None:
        self.edits: tuple[Edit, ...] = ()
        self.differences: tuple[Difference, ...] = ()
        self.changes = 0
        self.send: Callable[[], None] = lambda: None
        """Returns once the sidecar has the findings, since the process may be about to end."""
        self._lock = threading.Lock()

    def add(self, finding: Edit | Difference) -> None:
        with self._lock:
            before = self.edits, self.differences
            if isinstance(finding, Edit):
                self.edits = distinct_edits([*self.edits, finding])
            else:
                self.differences = earliest_differences([*self.differences, finding])
            is_new = (self.edits, self.differences) != before
            self.changes += is_new
        if is_new:
            self.send()


noted = Findings()


def note_edit(item: str, message: str) -> None:
    """Record that the script now builds `item` differently, and what became of that."""
    log.warning("%s: %s", item, message)
    noted.add(Edit(*_bounded(item, message)))


def note_difference(item: str, step: int, message: str) -> None:
    """Record that `item` is not at `step` what it was in the run that this one continues."""
    log.warning("the resume is not exact: %s at step %d: %s", item, step, message)
    noted.add(Difference(*_bounded(item, message), step=max(operator.index(step), 0)))


def _bounded(item: str, message: str) -> tuple[str, str]:
    return (
        messages.printable(item)[: messages.MAX_ITEM_LENGTH],
        messages.printable(message)[: messages.MAX_FINDING_LENGTH],
    )
