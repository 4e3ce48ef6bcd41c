"""Refuses, or reports, the loops over a Loader that a resume could not continue exactly."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.errors import UsageError
from laststep.torch._introspection import script
from laststep.torch._introspection.counters import ScriptLoop
from laststep.torch._loop.epoch_start import EpochStart
from laststep.torch._loop.passes import Pass
from laststep.torch._loop.thread_relay import ThreadRelay

_DRAWN_BEFORE_JOIN = (
    "this iterator drew batches before laststep.join(), so after a resume it would hand out the "
    "first ones again: make the iterator, or the prefetcher that holds it, after join()"
)
_OUT_OF_DATE = (
    "this iterator is out of date: a Loader has one position, which a later iter() or a loaded "
    "checkpoint has taken over. For two iterators at once, make two Loaders"
)
_CYCLE = (
    "itertools.cycle repeats its own copy of the Loader's first pass, which after a resume is only "
    "the rest of an epoch. Use a generator with `while True: yield from loader`"
)
_UNSEEN_TRANSFER = (
    "another thread draws the Loader's batches and hands them over by other means than a "
    "queue.Queue, so a checkpoint cannot tell which ones the steps have used. Use a queue.Queue, "
    "or draw in the training thread and let num_workers= load ahead"
)
_PASS_BEFORE_THE_LOOP = (
    "the script reads the whole Loader between laststep.join() and its training loop, which uses "
    "up an epoch at every start. Do that before join(), or under torch.no_grad()"
)
_NEEDS_A_BATCH = (
    "the prefetcher fails if the Loader gives no batch, as it does once after a resume from an "
    "epoch's last step, so that the code after the loop still runs. Have it end quietly when there "
    "is no first batch, or leave it out and let num_workers= and pin_memory= load ahead"
)


class LoopChecks:
    """Checks that a resume could continue the script's loop over one Loader.

    Most checks run when the first training step ends. A loop that is certain to break a resume
    raises `UsageError`, and a fault that shows only after a resume is reported as a difference.
    """

    def __init__(self, epoch_start: EpochStart) -> None:
        self._epoch_start = epoch_start
        self.needs_a_batch = False
        """Whether the script's prefetcher would fail on an `iter()` that yields no batch."""
        self.script_reads_epoch = False
        """Whether the script has read `Loader.epoch`, and so can start in any epoch."""
        self.last_epoch_length: list[Any] = []
        """The last epoch's resume point in batches, its length, and whether it was left early."""
        self._is_inside_generator = False
        """Whether a generator drives the prefetcher, and so can start it again for each epoch."""
        self._uses_cycle = False
        self._started_before_join: Pass | None = None

    def restart(self, saved: Mapping[str, Any]) -> None:
        """Resets the checks of the script's loop when the Loader is given a new position.

        `saved` is the checkpoint's record of that loop, from which the last epoch's length is
        taken.
        """
        self._uses_cycle = False
        self.last_epoch_length = list(saved.get("lengths", ()))

    def on_join(self, latest: Pass | None, thread_is_drawing: bool) -> None:
        """Raises `UsageError` if a thread is still prefetching from an `iter()` made before `join`.

        `latest` is the record of the last `iter(loader)`. If it has been read from, it is
        remembered, so that any later use of that iterator gets a fitting error message.
        """
        if latest and latest.started and thread_is_drawing:
            raise UsageError(_DRAWN_BEFORE_JOIN)
        self._started_before_join = latest if latest and latest.started else None

    def stale_iterator_error(self, pass_: Pass) -> UsageError:
        """Returns the error for using an iterator that a later `iter()` or a load has replaced."""
        return UsageError(
            _DRAWN_BEFORE_JOIN if pass_ is self._started_before_join else _OUT_OF_DATE
        )

    def require_no_cycle(self, loop: ScriptLoop) -> None:
        """Raises `UsageError` if `itertools.cycle` wraps the Loader.

        The error is raised again after the first step, in case a thread or a handler swallows it.
        """
        if loop.cycles:
            self._uses_cycle = True
            raise UsageError(_CYCLE)

    def inspect_first_draw(self) -> None:
        """Notes whether the code that asks for the first batch would fail if there were none.

        Some prefetchers do, and a resume from an epoch's last step begins with an empty iterator.
        """
        frames = script.stack()[:2]
        # In a __next__, the StopIteration of an empty pass ends the loop as it should.
        is_starting = any(each.f_code.co_name in ("__init__", "__iter__") for each in frames)
        is_wrapper = is_starting or script.is_generator(frames[0])
        self.needs_a_batch = is_wrapper and script.needs_a_batch(frames[0])
        self._is_inside_generator = script.is_generator(frames[-1]) and len(frames) > 1

    def check_first_step(self, pass_: Pass | None, relay: ThreadRelay[Any]) -> None:
        """Raises `UsageError` if the script uses the Loader in a way that a resume cannot continue.

        An example is `itertools.cycle(loader)`. This runs after the attempt's first step, and
        `pass_` is the record of the `iter(loader)` that gave that step its batches, if any did.
        """
        if self._uses_cycle:
            raise UsageError(_CYCLE)
        if relay.threaded and not relay.delivered:
            raise UsageError(_UNSEEN_TRANSFER)
        if pass_ is None or not pass_.started:
            return
        before = pass_.previous
        if before and before.site != pass_.site and not before.start.batches and not pass_.end:
            raise UsageError(_PASS_BEFORE_THE_LOOP)
        if pass_.last.batches - pass_.start.batches == 1 and not pass_.end:
            self.needs_a_batch = False  # it holds no batch back, so it is no prefetcher
        statement = pass_.loop.statement
        if statement and statement.running_in():
            if pass_.loop.owns_iterator:
                self._epoch_start.check()
            # Otherwise a resume can go straight on to the next epoch.
            needs_empty_pass = statement.may_be_followed_by_code() or not self.script_reads_epoch
            if self.needs_a_batch and needs_empty_pass and not self._is_inside_generator:
                raise UsageError(_NEEDS_A_BATCH)
        if kinds := pass_.loop.unrestored:
            _note_difference(
                f"the {' and '.join(kinds)} around the Loader could not be restored, and counts "
                "from the start again. Keep the count in the State"
            )

    def compare_epoch_lengths(self, ended: Pass, resumed_at: int) -> None:
        """Reports a difference if a resumed epoch has run for more batches than the others do.

        That happens when the script limits its epochs with a counter of its own, which is not saved
        and starts from zero after a resume. `ended` is the epoch that has just ended, and
        `resumed_at` is the batch at which it was resumed, or 0.
        """
        now, last = [resumed_at, ended.last.batches, ended.end != "ran out"], self.last_epoch_length
        pairs = [(now, last), (last, now)] if last else []
        for (at, length, _), (other_at, cap, capped) in pairs:
            if at and not other_at and capped and length != cap and cap in (at, length - at):
                _note_difference(
                    f"the epoch that was resumed had {length} batches, and the script ends others "
                    f"after {cap}. Count with enumerate(loader), or keep the count in the State"
                )
        self.last_epoch_length = now

    def report_changed_prefetch_depth(self) -> None:
        """Reports a difference, because the script's prefetch depth has changed since the save."""
        _note_difference(
            "the script prefetches another number of batches than before the checkpoint, so some "
            "may be skipped or repeated. Keep the prefetch depth the same"
        )


def _note_difference(message: str) -> None:
    """Reports a way in which the resumed Loader does not repeat the interrupted run."""
    findings.note_difference("Loader", current_job.step() or 0, message)
