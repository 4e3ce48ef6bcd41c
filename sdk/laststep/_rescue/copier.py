"""Defines what a framework's adapter provides for rescues."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from laststep._runtime.rescue_state import Boundary, Record
from laststep.checkpoint import Checkpoint


class NoRescue(Exception):
    """The state cannot be rescued in this attempt. The message is a phrase for the job's status."""


class NoBoundary(Exception):
    """The state cannot be rescued at this step, but may be at a later one."""


class Copier(Protocol):
    """Copies a state between two steps, and writes a rank's share of a checkpoint from the copy."""

    def partners(self, *, is_forced: bool) -> Iterable[int]:
        """Returns the ranks that could be this one's partner, the most suitable first.

        Raises `NoRescue`. `is_forced` allows what is off by default.
        """

    def copy(self, step: int, partner: int, shares: Sequence[bytes], reused: Any) -> Boundary:
        """Returns the state's boundary at `step`. Raises `NoBoundary` or `NoRescue`.

        It also copies the pieces in other ranks' `shares`. `reused` is the `copies` of a boundary
        that is no longer needed, or `None`.
        """

    def release(self) -> None:
        """Lets go of the state's tensors, since no boundary follows for a long time."""

    def write(self, checkpoint: Checkpoint, record: Record, copies: Any) -> None:
        """Writes the files of `checkpoint.rank`, whose `record` this is, and declares them.

        It runs on a thread of its own, while the training thread may be anywhere in a later step.
        """
