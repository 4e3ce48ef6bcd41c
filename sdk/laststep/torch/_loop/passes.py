"""Decides where each `iter(loader)` starts, and which position a checkpoint gets.

A *pass* is what one `iter()` yields. As with a DataLoader, each pass that feeds training steps is
an epoch, whether it runs out or is dropped early. A pass that feeds no step is a *peek*, and leaves
the position as it was. Only a later step, or a later `iter()`, shows which of the two a pass was.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Position:
    """A place between two batches of a Loader."""

    epoch: int
    cursor: Any
    """The place in the dataset: a count of samples, or a `Cursor` for an `IterableDataset`."""
    batches: int = 0
    """How many batches of the epoch lie before this position."""


@dataclass(eq=False)
class Pass:
    """A record of what one `iter(loader)` has yielded, and of how the script has used it."""

    start: Position
    site: int
    """A number for the place in the script that called `iter()`."""
    previous: Pass | None
    """The earlier `iter(loader)` from which this one took over the Loader's position."""
    base: Position
    """The position to go back to if no training step uses this iterator's batches."""
    last: Position
    """The position after the last batch that this iterator has yielded."""
    trains: bool = True
    """Whether gradients were enabled at `iter()`, as they are not during an evaluation."""
    follows_unused: bool = False
    """Whether this iterator replaces one that stood at an epoch's end and was never used."""
    is_aside: bool = False
    """Whether this iterator is an evaluation that runs before the rest of a resumed epoch."""
    started: bool = False
    """Whether the script has asked this iterator for a batch."""
    first_step: int | None = None
    """The job's step count at the first request for a batch."""
    last_step: int | None = None
    """The job's step count at the latest request for a batch."""
    fed_a_step: bool = False
    """Whether a training step is known to have used a batch of this iterator."""
    is_looped_over: bool = False
    """Whether a `for` statement or a generator in the training thread draws from this iterator."""
    end: Literal["ran out", "dropped"] | None = None
    after: Position | None = None
    """The start of the next epoch, once this iterator has run out or has been left."""
    loop: Any = None
    """The `ScriptLoop` that describes the script's loop over this iterator."""
    made_at: tuple[int | None, bool] | None = None
    """The job's step count when `iter()` was called, and whether its loop had begun."""

    def interrupts(self, other: Pass | None) -> bool:
        """Returns whether this `iter(loader)` was made in the middle of the training epoch `other`.

        That is so if `other` has been trained on, has not ended, and comes from another line of the
        script.
        """
        return bool(other and other.fed_a_step and not other.end and other.site != self.site)


class Passes:
    """Tracks one Loader's `iter()` calls, and decides which of them are training epochs.

    Any other call, such as `next(iter(loader))` to look at a batch, leaves the position as it was.
    """

    def __init__(self, origin: Position, next_epoch: Callable[[Position], Position]) -> None:
        self.origin = origin
        self._next_epoch = next_epoch
        self.current: Pass | None = None
        self.peek_sites: set[int] = set()
        """The script's `iter()` calls before its first step whose batches it does not train on."""
        self.any_step = False
        """Whether a training step in this process has used a batch of the Loader."""

    def begin(self, site: int, step: int | None, trains: bool, used_up: bool) -> Pass:
        """Registers a new `iter(loader)` as the current iterator, and returns its record.

        It starts the next epoch, unless the previous iterator was never read or was only a look at
        the data from another line. It then starts where that one did. `used_up` forces the next
        epoch. `site` identifies the calling line, and `trains` says whether gradients are enabled.
        """
        self.resolve(step)
        old = self.current
        if old and old.is_looped_over and not (old.end or used_up) and old.site != site:
            old.fed_a_step = self.any_step = True  # the new pass is a peek within its first step
        if old is None:
            start, base, previous = self.origin, self.origin, None
        elif used_up:
            start = base = old.after or self._next_epoch(old.last)
            previous = old
        elif not old.started:
            start, base, previous = old.start, old.base, old.previous
        elif site != old.site and not old.fed_a_step and (not old.after or self._is_peek(old)):
            if self.any_step or old.is_aside:
                self.peek_sites.discard(old.site)
            else:
                self.peek_sites.add(old.site)
            start, base, previous = old.base, old.base, old.previous
        else:
            start = old.after or self._next_epoch(old.last)
            repeats_a_peek = not old.fed_a_step and (not old.after or self._is_peek(old))
            base, previous = (old.base, old.previous) if repeats_a_peek else (start, old)
        if previous is not None:
            previous.previous = None
        self.current = Pass(start, site, previous, base, start, trains)
        return self.current

    def set_aside(self, pass_: Pass) -> None:
        """Marks `pass_` as an evaluation that runs right after a resume, and moves it an epoch on.

        The rest of the interrupted epoch is thereby kept for the training loop.
        """
        pass_.start = pass_.last = self._next_epoch(pass_.start)
        pass_.is_aside, pass_.trains = True, False

    def forget_evaluation(self) -> None:
        """Forgets the latest `iter(loader)` if it was an evaluation that ended before any training.

        An evaluation is an iterator that was made under `no_grad`. Forgetting it keeps it from
        counting as an epoch.
        """
        now = self.current
        if now and now.end and not now.trains and not self.any_step:
            self.peek_sites.add(now.site)
            self.current = None

    def may_continue(self, pass_: Pass, step: int | None) -> bool:
        """Returns whether `pass_` is the Loader's current iterator, and so may yield a batch.

        If only a look at the data from another line has replaced it, it becomes current again.
        `step` is the job's step count, which is recorded with the request.
        """
        self.resolve(step)
        now = self.current
        if now and now.previous is pass_ and not now.fed_a_step and now.site != pass_.site:
            self.current = pass_
        if self.current is not pass_:
            return False
        if not pass_.started:
            pass_.started, pass_.first_step = True, step
        pass_.last_step = step
        return True

    def finish(self, pass_: Pass, after: Position | None) -> None:
        """Records that an iterator has ended.

        `after` is the next epoch's start if the iterator ran out, and `None` if it was left early.
        """
        after_pass = after or self._next_epoch(pass_.last)
        pass_.end, pass_.after = "ran out" if after else "dropped", after_pass

    def resolve(self, step: int | None) -> None:
        """Marks the current `iter(loader)` as a training epoch if a step has ended since it began.

        `step` is the job's step count. If that step had its batch from an earlier, unfinished
        iterator, the current one was only a look at the data, and the earlier one is current again.
        """
        now = self.current
        if now is None or now.fed_a_step or step is None or now.first_step in (None, step):
            return
        before = now.previous
        if before and now.interrupts(before) and before.last_step == now.first_step:
            self.current = (
                before  # the step had its batch from the earlier pass, and this was a peek
            )
            return
        now.fed_a_step = self.any_step = True
        self.peek_sites.discard(now.site)

    def feeding(self, step: int | None) -> Pass | None:
        """Returns the record of the `iter(loader)` that supplies the training steps, if any does.

        That is the current iterator, or the one before if the current one is still unread or is
        only a look at the data. `step` is the job's step count.
        """
        self.resolve(step)
        now = self.current
        return now.previous if now and (not now.started or self._is_peek(now)) else now

    def position(self, step: int | None) -> Position:
        """Returns the Loader's position after the last batch that was fetched for training.

        Prefetched batches count, and mere looks at the data do not. `step` is the job's step count.
        """
        pass_ = self.feeding(step)
        now = self.current
        if now is None or pass_ is None:
            return now.base if now else self.origin
        if pass_ is not now and not now.started and not pass_.end:
            return now.start if now.site == pass_.site else pass_.last
        return pass_.after or pass_.last

    def _is_peek(self, pass_: Pass) -> bool:
        """Returns whether an `iter(loader)` has turned out to be only a look at the data.

        No training step has used its batches, and it was dropped early, has finished under
        `no_grad`, or was made on another line than the training epoch before it.
        """
        if pass_.fed_a_step:
            return False
        before = pass_.previous
        elsewhere = before is not None and before.fed_a_step and before.site != pass_.site
        return pass_.end == "dropped" or elsewhere or (pass_.end is not None and not pass_.trains)
