"""Collects what differs between a resumed run and the run that it continues.

An edit is a change that the user has made to the script. A difference is a resume that is not
exact. Each finding is logged, and travels in the rank's status to the sidecar and on to the job's
status.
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
    """The edits and differences that one process has found. Any thread may add to or read them."""

    def __init__(self) -> None:
        self.edits: tuple[Edit, ...] = ()
        self.differences: tuple[Difference, ...] = ()
        self.changes = 0
        """A version number, which grows whenever `edits` or `differences` changes."""
        self.send: Callable[[], None] = lambda: None
        """A function that sends the edits and differences, and waits for the sidecar to have them.

        It waits because the process may exit next.
        """
        self._lock = threading.Lock()

    def add(self, finding: Edit | Difference) -> None:
        """Records an edit or a difference, and sends it to the sidecar if it adds anything new."""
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
"""The edits and differences that this process has found."""


def note_edit(item: str, message: str) -> None:
    """Reports that the script now builds `item` differently. `message` says what the resume did."""
    log.warning("%s: %s", item, message)
    noted.add(Edit(*_bounded(item, message)))


def note_difference(item: str, step: int, message: str) -> None:
    """Reports that, at `step`, `item` is not what it was in the run that this one continues."""
    log.warning("the resume is not exact: %s at step %d: %s", item, step, message)
    noted.add(Difference(*_bounded(item, message), step=max(operator.index(step), 0)))


def _bounded(item: str, message: str) -> tuple[str, str]:
    """Returns the item and the message as printable text that fits the protocol's limits."""
    return (
        messages.printable(item)[: messages.MAX_ITEM_LENGTH],
        messages.printable(message)[: messages.MAX_FINDING_LENGTH],
    )
