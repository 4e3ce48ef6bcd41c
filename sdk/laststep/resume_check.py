"""Compares steps that are trained a second time with the first time."""

from __future__ import annotations

import sys
from typing import Any

from laststep.checkpoint import Checkpoint, State
from laststep.member import Member
from laststep.protocol import Save


def saw_batch(batch: Any) -> None:
    """Tell the check about a batch that a loader has just given to the training loop."""


class ResumeCheck:
    """One rank's comparison. Only the training thread calls its methods."""

    def __init__(self, state: State, member: Member) -> None:
        self._state, self._member = state, member
        self.next_step = sys.maxsize
        """The next count at which `stepped` has to be called."""

    def joined(self, checkpoint: Checkpoint | None) -> None:
        """Begin, once `checkpoint` has been loaded."""

    def stepped(self, step: int) -> None:
        """Record or compare the step that brings the count to `step`."""

    def saved(self, save: Save) -> None:
        """Note that a later attempt may resume from `save`."""
