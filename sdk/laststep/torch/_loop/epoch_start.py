"""Watches the code between `join` and the first batch, which runs again at every resume.

It is usually the top of the loop over epochs. In the middle of an epoch it has already had its
effect once, and that effect is in the checkpoint.
"""

from __future__ import annotations

import weakref
from typing import Any, Protocol, runtime_checkable

import torch

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.errors import UsageError
from laststep.torch import _random
from laststep.torch._changes.edits import summarize
from laststep.torch._introspection import heap
from laststep.torch._loop.resets import RestoredValues


@runtime_checkable
class HasItemValues(Protocol):
    """Describes the part of `State`'s interface that lists its items, such as the model."""

    def item_values(self) -> dict[str, Any]:
        """Returns the State's items by name, such as the model or a dict of running totals."""


class EpochStart:
    """Compares the script's state after `join` with its state when it asks for the first batch.

    It looks at the State's items, the learning-rate schedulers and the global random number
    generators.
    """

    def __init__(self) -> None:
        self._schedulers: list[tuple[weakref.ref[Any], Any]] = []
        self._generators: dict[str, Any] | None = None
        self._stepped: str | None = None
        """The class name of a scheduler that the script has stepped before its first batch."""
        self._restored: RestoredValues | None = None

    def after_join(self) -> None:
        """Records the schedulers, random states and restored items right after `laststep.join`.

        `first_batch` later compares them, to see what the script has changed before its first
        batch.
        """
        found = heap.instances((torch.optim.lr_scheduler.LRScheduler,))
        self._schedulers = [(weakref.ref(each), getattr(each, "last_epoch", 0)) for each in found]
        self._generators = _random.capture()
        if current_job.step() and isinstance(state := current_job.state(), HasItemValues):
            self._restored = RestoredValues(state.item_values())

    def loop_starts(self) -> None:
        """Records the global random states anew when the training loop starts.

        Random numbers that the script has drawn before the loop are thereby ignored here, because
        the State deals with those itself.
        """
        if self._generators is not None:
            self._generators = _random.capture()

    def first_batch(self, in_mid_epoch: bool) -> None:
        """Undoes or reports what the script has changed between `join` and its first batch.

        It does so only if `in_mid_epoch`, which means that this is a resume in the middle of an
        epoch. The code at the top of the epoch, such as `total_loss = 0`, has then run a second
        time.
        """
        for reference, count in self._schedulers:
            if (scheduler := reference()) and getattr(scheduler, "last_epoch", 0) != count:
                self._stepped = type(scheduler).__name__
        before, self._generators, self._schedulers = self._generators, None, []
        restored, self._restored = self._restored, None
        # With job.steps(), the State restores the generators when that loop begins.
        if before is None or not in_mid_epoch or current_job.counts_its_own_steps():
            return
        if changed := restored.undo_resets() if restored else []:
            findings.note_difference(
                changed[0],
                current_job.step() or 0,
                f"the code between join() and the loop over batches changed {summarize(changed)} "
                "again in the middle of an epoch. Change it after that loop, or work it out from "
                "the epoch's number",
            )
        now = _random.capture()
        moved = [name for name in _random.changed(before, now) if name in before]
        drew = [name for name in moved if not _random.is_just_seeded(name, now[name])]
        # The draws of the steps go on as they would have, also if the epoch begins with a seed.
        _random.restore(before)
        if drew:
            findings.note_difference(
                "Loader",
                current_job.step() or 0,
                f"the code before the loop over batches used {drew[0]}'s random generator again in "
                "the middle of an epoch, so any numbers that it drew are new ones. Draw them from "
                "a generator of their own that is seeded with the epoch",
            )

    def check(self) -> None:
        """Raises `UsageError` if the script steps a learning-rate scheduler before its first batch.

        A resume in the middle of an epoch would run that line again, and so step it once too often.
        """
        if self._stepped:
            raise UsageError(
                f"the script steps its {self._stepped} before the loop over the Loader, so a "
                "resume in the middle of an epoch would step it once more. Step it after that loop"
            )
