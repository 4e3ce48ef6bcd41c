"""Ties one loader's iterators to the script's loop over epochs, or refuses a loop that restarts."""

from __future__ import annotations

import os
import sys
from types import FrameType

from laststep._runtime import current_job
from laststep.errors import UsageError
from laststep.torch._introspection.epoch_loops import FixedLoop, fixed_loops
from laststep.torch._loop import epoch_range
from laststep.torch._loop.epoch_range import EpochRange, Record
from laststep.torch._loop.passes import Pass
from laststep_common.protocol.messages import SOCKET_VARIABLE


class EpochCount:
    """Says, for a checkpoint, where one loader stands in the script's loop over epochs.

    `saved` is the checkpoint's result of `describe`, if there is one.
    """

    def __init__(self, saved: Record | None) -> None:
        self.saved = saved
        self._range: EpochRange | None = None
        self._fixed: list[FixedLoop] = []
        """The loops around the latest `iter(loader)` before the first step that count from 0."""
        self._passes: list[Pass] = []
        """The first iterator that has trained in `_epoch`, those still open, and the latest."""
        self._epoch: int | None = None
        self._is_looped_over = False
        """Whether a `for` statement inside the loop over epochs has trained on the loader."""

    def loop_starts(self) -> None:
        """Follows the loop that the script is about to start, if it is a loop over a range."""
        self._range = epoch_range.follow(self.saved)

    def note_loops(self, stack: list[FrameType]) -> None:
        """Records the loops around an `iter(loader)` before the first step, given its frames."""
        self._fixed = list(fixed_loops(stack))

    def note_iterator(self, pass_: Pass) -> None:
        """Records in which epoch of the script's loop an `iter(loader)` is made."""
        if self._range is None or self._range.epoch is None:
            return
        self._is_looped_over |= any(each.trains and each.loop.statement for each in self._passes)
        earlier = self._passes if self._epoch == self._range.epoch else []
        trained = [each for each in earlier if each.end and _has_trained(each)]
        unfinished = [each for each in earlier if each.started and not each.end]
        self._epoch, self._passes = self._range.epoch, [*trained[:1], *unfinished, pass_]

    def describe(self, inside: Pass | None, is_resuming: bool) -> Record | None:
        """Returns the record from which a resume continues the loop over epochs.

        `inside` is the iterator whose loop the script is in, if any. `is_resuming` says that the
        loader still stands at the checkpoint's position, in the middle of an epoch.
        """
        if self._range is None or self._range.epoch is None:
            return self.saved
        self._is_looped_over |= any(each.trains and each.loop.statement for each in self._passes)
        if not (self._is_looped_over or self.saved):
            return None
        passes = self._passes if self._epoch == self._range.epoch else []
        is_inside = is_resuming or bool(inside in passes and inside and inside.loop.statement)
        past = any(each.started for each in passes) or current_job.is_counting_a_step()
        repeats = any(
            _has_trained(each) and each.end and not (inside and inside.site == each.site)
            for each in passes
        )
        return self._range.describe(is_inside, past, repeats)

    def check(self, pass_: Pass) -> None:
        """Raises `UsageError` if a resume would count the epochs around `pass_` from the start."""
        if sys.gettrace() is not None and SOCKET_VARIABLE not in os.environ:
            return  # a debugger has hidden the loop's start, in a run that never resumes
        has_statement = pass_.loop.statement is not None
        followed = self._range.header.loop if self._range and has_statement else None
        for each in self._fixed:
            if each.loop is followed or not (has_statement or each.makes_iterators):
                continue
            if each.is_used or (each.is_bounded and not current_job.counts_its_own_steps()):
                raise UsageError(
                    f"the loop at {each.where} would count its epochs from the start again after "
                    "a resume. Start it at the loader's epoch, as in "
                    "`for epoch in range(loader.epoch, epochs)`, or keep its count in the State"
                )


def _has_trained(pass_: Pass) -> bool:
    """Returns whether a step has ended between two of an iterator's batches."""
    return pass_.first_step != pass_.last_step
