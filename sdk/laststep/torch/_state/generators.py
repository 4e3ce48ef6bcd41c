"""Decides which states of the global generators a checkpoint gets, and when a resume sets them."""

from __future__ import annotations

from typing import Any

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.torch import _random

States = dict[str, Any]


class GlobalGenerators:
    """The script's set-up, from `join` to its loop, runs again at every start.

    So a resume gives the set-up the states that it had at the run's first start, and sets those of
    the checkpoint when the loop begins.
    """

    def __init__(self) -> None:
        self._at_join: States | None = None
        self._pending: States | None = None
        self._in_set_up = self._saw_loop = False
        self.set_up_draws = False

    def join(self, has_set_up: bool) -> None:
        """Note the states at `join`. A framework's adapter has no set-up that is done again."""
        self._at_join, self._in_set_up = _random.capture(), has_set_up

    def loop_starts(self) -> None:
        """End the set-up."""
        if self._in_set_up and self._at_join:
            self.set_up_draws = bool(_random.changed(self._at_join, _random.capture()))
            self._in_set_up, self._saw_loop = False, True
        if self._pending:
            _random.restore(self._pending)
            self._pending = None

    def first_step_ends(self) -> None:
        """End the set-up of a loop whose start was not seen."""
        if self._pending and self.set_up_draws:
            _random.restore(self._pending)
            findings.note_difference(
                "generators",
                current_job.step() or 0,
                "the script draws random numbers between join() and its loop, and the loop's start "
                "was not seen, so the generators were restored one step late. Draw before join()",
            )
        self._pending, self._in_set_up = None, False
        self.set_up_draws = self.set_up_draws and self._saw_loop

    def describe(self) -> tuple[States, States | None, bool]:
        """Return the states to save, those for the set-up, and whether the loop's start is seen."""
        in_loop = self._saw_loop or self._pending is not None
        now = self._pending or (self._in_set_up and self._at_join) or _random.capture()
        return now, self._at_join if self.set_up_draws else None, in_loop

    def resume(self, at_save: States, at_join: States | None, in_loop: bool) -> None:
        """Take over what `describe` returned, during `join`."""
        self._at_join, self.set_up_draws = at_join or at_save, at_join is not None
        self._pending = at_save if in_loop or at_join else None
        _random.restore(self._at_join)

    def keep_present(self) -> None:
        """Leave the generators as they are when the loop begins."""
        self._pending = None

    def load(self, at_save: States) -> None:
        """Set the states now, for a load that is not a resume."""
        self._pending = None
        _random.restore(at_save)
