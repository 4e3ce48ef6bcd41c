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
        self._deferred: States | None = None
        self._in_set_up = False
        self._saw_loop = False
        self.set_up_draws = False

    def join(self, has_set_up: bool) -> None:
        """Note the states at `join`. A framework's adapter has no set-up that is done again."""
        self._at_join, self._in_set_up = _random.capture(), has_set_up

    def end_set_up(self, *, at_loop_start: bool) -> None:
        """Ends the script's set-up, and sets the checkpoint's states if a resume has deferred them.

        It is called when the loop starts, and again when the first step ends in case the loop's
        start was not seen. By then it is too late for an exact resume if the set-up draws random
        numbers, which is reported. If the set-up draws none, `resume` has set the right states.
        """
        is_late = not at_loop_start and self.set_up_draws
        if not at_loop_start:
            self.set_up_draws = self.set_up_draws and self._saw_loop
        elif self._in_set_up and self._at_join:
            self.set_up_draws = bool(_random.changed(self._at_join, _random.capture()))
            self._saw_loop = True
        deferred, self._deferred, self._in_set_up = self._deferred, None, False
        if deferred and (at_loop_start or is_late):
            _random.restore(deferred)
        if deferred and is_late:
            findings.note_difference(
                "generators",
                current_job.step() or 0,
                "the script draws random numbers between join() and its loop, and the loop's start "
                "was not seen, so the generators were restored one step late. Draw before join()",
            )

    def describe(self) -> tuple[States, States | None, bool]:
        """Return the states to save, those for the set-up, and whether the loop's start is seen."""
        in_loop = self._saw_loop or self._deferred is not None
        now = self._deferred or (self._in_set_up and self._at_join) or _random.capture()
        return now, self._at_join if self.set_up_draws else None, in_loop

    def resume(self, at_save: States, at_join: States | None, in_loop: bool) -> None:
        """Take over what `describe` returned, during `join`."""
        self._at_join, self.set_up_draws = at_join or at_save, at_join is not None
        self._deferred = at_save if in_loop or at_join else None
        _random.restore(self._at_join)

    def discard_deferred(self) -> None:
        """Leave the generators as they are when the loop begins."""
        self._deferred = None

    def load(self, at_save: States) -> None:
        """Set the states now, for a load that is not a resume."""
        self._deferred = None
        _random.restore(at_save)
