"""Decides which states of the global random number generators are saved, and when they are set."""

from __future__ import annotations

from typing import Any

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.torch import _random

States = dict[str, Any]


class GlobalGenerators:
    """Saves and restores one rank's global random number generators.

    The *set-up* is the script's code from `join` to its training loop, and it runs again at every
    start. So a resume first gives the set-up the states that it had at the run's first start, and
    defers the checkpoint's states until the loop begins.
    """

    def __init__(self) -> None:
        self._at_join: States | None = None
        """The random states with which the script's code between `join` and its loop begins."""
        self._deferred: States | None = None
        """The checkpoint's random states, which are set only when the training loop begins."""
        self._at_loop_start: States | None = None
        self._in_set_up = False
        self._saw_loop = False
        self.set_up_draws = False
        """Whether the script draws random numbers between `join` and its training loop."""

    def join(self, has_set_up: bool) -> None:
        """Records the generators' states at `join`.

        `has_set_up` is false under a framework's adapter, where no code of the script runs again.
        """
        self._at_join, self._in_set_up = _random.capture(), has_set_up

    def end_set_up(self, *, at_loop_start: bool) -> None:
        """Notes that training has begun, and sets the random states that a resume has deferred.

        It is called when the loop starts, and again when the first step ends in case the loop's
        start was not seen. By then it is too late for an exact resume if the script draws random
        numbers between `join` and its loop, which is reported. If it draws none there, `resume` has
        set the right states.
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
        if at_loop_start:
            self._at_loop_start = _random.capture()
        if deferred and is_late:
            findings.note_difference(
                "generators",
                current_job.step() or 0,
                "the script draws random numbers between join() and its loop, and the loop's start "
                "was not seen, so the generators were restored one step late. Draw before join()",
            )

    def drawn_in_loop(self) -> list[str]:
        """Returns the names of the generators that have been drawn from since the loop began."""
        before = self._at_loop_start or self._at_join
        return _random.changed(before, _random.capture()) if before else []

    def describe(self) -> tuple[States, States | None, bool]:
        """Returns what a checkpoint stores of the generators.

        That is the states to continue from, the states at `join` if the code before the training
        loop draws random numbers, and whether the start of this script's loop can be seen.
        """
        in_loop = self._saw_loop or self._deferred is not None
        now = self._deferred or (self._in_set_up and self._at_join) or _random.capture()
        return now, self._at_join if self.set_up_draws else None, in_loop

    def resume(self, at_save: States, at_join: States | None, in_loop: bool) -> None:
        """Sets the random states for the code before the loop, from what `describe` returned.

        The states at the checkpoint's step are kept for `end_set_up` to set when the loop begins.
        """
        self._at_join, self.set_up_draws = at_join or at_save, at_join is not None
        self._deferred = at_save if in_loop or at_join else None
        _random.restore(self._at_join)

    def discard_deferred(self) -> None:
        """Drops the checkpoint's random states, so that they are not set when the loop starts."""
        self._deferred = None

    def load(self, at_save: States) -> None:
        """Sets the generators to a checkpoint's states at once, for a load that is not a resume."""
        self._deferred = None
        _random.restore(at_save)
