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
        """Records a changed setting (`Edit`) or an inexact resume (`Difference`).

        If the finding is new, it is sent to the sidecar, which passes it on to the job's status.
        """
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
    """Warns that the user has changed part of the script's set-up since the resumed checkpoint.

    `item` names that part, such as the optimizer, and `message` says how the resume handled the
    change. Both go to the log and to the job's status.
    """
    log.warning("%s: %s", item, message)
    noted.add(Edit(*_bounded(item, message)))


def note_difference(item: str, step: int, message: str) -> None:
    """Warns, in the log and in the job's status, that a resume is not exact.

    `item` names what was not restored as it was, `step` is where that showed, and `message`
    explains it.
    """
    log.warning("the resume is not exact: %s at step %d: %s", item, step, message)
    noted.add(Difference(*_bounded(item, message), step=max(operator.index(step), 0)))


def _bounded(item: str, message: str) -> tuple[str, str]:
    """Returns a finding's name and message, cut to the lengths that the sidecar accepts.

    Characters that UTF-8 cannot encode are replaced.
    """
    return (
        messages.printable(item)[: messages.MAX_ITEM_LENGTH],
        messages.printable(message)[: messages.MAX_FINDING_LENGTH],
    )
