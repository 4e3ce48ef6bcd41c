"""Decides where each `iter(loader)` starts, and which position a checkpoint gets.

A *pass* is what one `iter()` yields. As with a DataLoader, each pass that feeds the steps is an
epoch, whether it runs out or is dropped early. A pass that feeds no step is a *look*, and changes
nothing. Only a later step, or a later `iter()`, shows which of the two a pass was.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Mark:
    """A position between two batches."""

    epoch: int
    cursor: Any
    """The place in the dataset, in the terms of the Loader's source."""
    batches: int = 0
    """How many batches of the epoch lie before it."""


@dataclass(eq=False)
class Pass:
    """What is known of one `iter(loader)`."""

    start: Mark
    site: int
    """Where the script called `iter()`."""
    previous: Pass | None
    """The pass that had the position before this one."""
    base: Mark
    """Where to go back to if this pass was a look."""
    last: Mark
    trains: bool = True
    """False under `torch.no_grad()`."""
    follows_unused: bool = False
    """Whether it takes the place of an iterator at an epoch's end that was never asked."""
    is_aside: bool = False
    """Whether it is a look that comes before the rest of a resumed epoch."""
    asked: bool = False
    first_step: int | None = None
    last_step: int | None = None
    """The job's step count at the first and at the latest request for a batch."""
    fed_a_step: bool = False
    is_looped_over: bool = False
    """Whether a `for` statement or a generator of the training thread draws from it."""
    end: Literal["ran out", "dropped"] | None = None
    after: Mark | None = None
    """The start of the next epoch, once this pass has ended."""
    loop: Any = None
    made_at: tuple[int | None, bool] | None = None
    """The job's step count when `iter()` was called, and whether its loop had begun."""


class Passes:
    """The passes over one Loader."""

    def __init__(self, origin: Mark, next_epoch: Callable[[Mark], Mark]) -> None:
        self.origin = origin
        self._cut = next_epoch
        self.current: Pass | None = None
        self.looks: set[int] = set()
        """The sites of the looks that the script takes before its first step."""
        self.any_step = False
        """Whether a pass has fed a step in this process."""

    def begin(self, site: int, step: int | None, trains: bool, used_up: bool) -> Pass:
        """Return the pass of a new `iter()`, which takes over the position.

        `used_up` says that the last pass counts as an epoch, whether or not it has fed a step.
        """
        self.settle(step)
        old = self.current
        if old and old.is_looped_over and not (old.end or used_up) and old.site != site:
            old.fed_a_step = self.any_step = True  # the new pass is a look within its first step
        if old is None:
            start, base, previous = self.origin, self.origin, None
        elif used_up:
            start = base = old.after or self._cut(old.last)
            previous = old
        elif not old.asked:
            start, base, previous = old.start, old.base, old.previous
        elif site != old.site and not old.fed_a_step and (not old.after or self._is_look(old)):
            (self.looks.discard if self.any_step or old.is_aside else self.looks.add)(old.site)
            start, base, previous = old.base, old.base, old.previous
        else:
            start = old.after or self._cut(old.last)
            repeats_a_look = not old.fed_a_step and (not old.after or self._is_look(old))
            base, previous = (old.base, old.previous) if repeats_a_look else (start, old)
        if previous is not None:
            previous.previous = None
        self.current = Pass(start, site, previous, base, start, trains)
        return self.current

    def set_aside(self, one: Pass) -> None:
        """Make `one` a look at the next epoch, as it is while the steps' own pass is open."""
        one.start = one.last = self._cut(one.start)
        one.is_aside, one.trains = True, False

    def forget_evaluation(self) -> None:
        """Make a look of a finished pass under `no_grad`, with which the script's set-up ends."""
        now = self.current
        if now and now.end and not now.trains and not self.any_step:
            self.looks.add(now.site)
            self.current = None

    def may_go_on(self, one: Pass, step: int | None) -> bool:
        """Return whether `one` may give a batch. It takes the position back from a look."""
        self.settle(step)
        now = self.current
        if now is not None and now.previous is one and not now.fed_a_step and now.site != one.site:
            self.current = one
        if self.current is not one:
            return False
        if not one.asked:
            one.asked, one.first_step = True, step
        one.last_step = step
        return True

    def finish(self, one: Pass, after: Mark | None) -> None:
        """Note that `one` has run out before `after`, or with None that it was dropped."""
        one.end, one.after = "ran out" if after else "dropped", after or self._cut(one.last)

    def settle(self, step: int | None) -> None:
        """Note that the current pass has fed a step, if one was counted since its first batch."""
        now = self.current
        if now is None or now.fed_a_step or step is None or now.first_step in (None, step):
            return
        before = now.previous
        is_open = before and before.fed_a_step and not before.end and before.site != now.site
        if before and is_open and before.last_step == now.first_step:
            self.current = before  # the step had its batch from that one, and this was a look
            return
        now.fed_a_step = self.any_step = True
        self.looks.discard(now.site)

    def feeding(self, step: int | None) -> Pass | None:
        """Return the latest pass that is not known as a look."""
        self.settle(step)
        now = self.current
        return now.previous if now and (not now.asked or self._is_look(now)) else now

    def position(self, step: int | None) -> Mark:
        """Return the position behind all batches that were drawn for the steps."""
        one = self.feeding(step)
        now = self.current
        if now is None or one is None:
            return now.base if now else self.origin
        if one is not now and not now.asked and not one.end:
            return now.start if now.site == one.site else one.last
        return one.after or one.last

    def _is_look(self, one: Pass) -> bool:
        if one.fed_a_step:
            return False
        before = one.previous
        elsewhere = before is not None and before.fed_a_step and before.site != one.site
        return one.end == "dropped" or elsewhere or (one.end is not None and not one.trains)
