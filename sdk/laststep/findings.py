"""What this process has found to differ between a resumed run and the run that it continues."""

from __future__ import annotations

import logging

log = logging.getLogger("laststep")


def note_edit(item: str, message: str) -> None:
    """Record that the script now builds `item` differently, and what became of that."""
    log.warning("%s: %s", item, message)


def note_difference(item: str, step: int, message: str) -> None:
    """Record that `item` is not at `step` what it was in the run that this one continues."""
    log.warning("the resume is not exact: %s at step %d: %s", item, step, message)
