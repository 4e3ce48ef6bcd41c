"""Decides which states of the global random number generators are saved, and when they are set."""

from __future__ import annotations

from typing import Any

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.torch import _random

States = dict[str, Any]


class GlobalGenerators:
    """Saves and restores one rank's global random number generators.

    The script's code between `join` and its training loop, called the *set-up*, runs again at every
    resume and may draw random numbers. So a resume first restores the random states that the set-up
    originally began with, and restores those of the checkpoint's step when the loop begins.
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
        """Records the states of the global random number generators when `laststep.join` runs.

        `has_set_up` says whether the script's own code runs between `join` and the training loop.
        It is false under a framework such as Lightning.
        """
        self._at_join, self._in_set_up = _random.capture(), has_set_up

    def end_set_up(self, *, at_loop_start: bool) -> None:
        """Notes that training has begun and, in a resume, sets the checkpoint's random states.

        It is called when the loop starts, with `at_loop_start`, and again after the first step, in
        case the loop's start could not be detected. If the second call has to restore the states,
        it is one step late and warns that the resume is not exact.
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
        """Returns the names of the global random generators used since the training loop began."""
        before = self._at_loop_start or self._at_join
        return _random.changed(before, _random.capture()) if before else []

    def describe(self) -> tuple[States, States | None, bool]:
        """Returns the three values about the global random generators that a checkpoint stores.

        The first is the states to continue training from. The second is the states at `join`, or
        `None` if the script draws nothing between `join` and its loop. The third is whether the
        start of that loop can be detected.
        """
        in_loop = self._saw_loop or self._deferred is not None
        now = self._deferred or (self._in_set_up and self._at_join) or _random.capture()
        return now, self._at_join if self.set_up_draws else None, in_loop

    def resume(self, at_save: States, at_join: States | None, in_loop: bool) -> None:
        """Restores the global random states at `join`, from the three values that `describe` gave.

        If the code before the training loop draws random numbers, it gets `at_join`, so that it
        draws the same ones again. `end_set_up` then sets `at_save`, the states of the checkpoint's
        step.
        """
        self._at_join, self.set_up_draws = at_join or at_save, at_join is not None
        self._deferred = at_save if in_loop or at_join else None
        _random.restore(self._at_join)

    def discard_deferred(self) -> None:
        """Drops the checkpoint's random states, so that they are not set when the loop starts."""
        self._deferred = None

    def load(self, at_save: States) -> None:
        """Sets the global random generators at once to `at_save`, their states in a checkpoint.

        It is for a load outside `laststep.join`, as when a script loads its best checkpoint.
        """
        self._deferred = None
        _random.restore(at_save)
