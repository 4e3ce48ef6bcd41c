"""Hands a Loader's batches to the script, and tracks which of them the steps have used."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from laststep._loop import steps
from laststep._resume_check import recorder
from laststep._runtime import current_job
from laststep.torch._introspection import script
from laststep.torch._introspection.counters import HeapSearch, ScriptLoop
from laststep.torch._loop.checks import LoopChecks
from laststep.torch._loop.epoch_start import EpochStart
from laststep.torch._loop.passes import Pass, Passes, Position
from laststep.torch._loop.prefetch import PrefetchTracker
from laststep.torch._loop.thread_relay import ThreadRelay
from laststep.torch._sources.indexed import IndexedSource
from laststep.torch._sources.settings import ReadMode
from laststep.torch._sources.streamed import StreamedSource


@dataclass(frozen=True)
class _Event:
    """A message to the training thread that a Loader's iterator has yielded `batch` or ended."""

    pass_: Pass
    position: Position
    batch: Any = None
    is_end: bool = False


class Feed:
    """Runs the iterators of one Loader, and knows the position that a checkpoint must hold.

    That position is not simply after the last batch yielded, since a script may look at batches
    without training on them, prefetch them, or leave an epoch early. Prefetchers, and counters such
    as `enumerate`, are followed only for a Loader that a `State` holds. A framework that saves the
    Loader itself allows for its own prefetching.
    """

    def __init__(self, source: IndexedSource | StreamedSource) -> None:
        self._source = source
        self._lock = threading.RLock()
        self.joined = False
        """Whether the Loader is an item of a State that has joined the job."""
        self.drawn = 0
        """How many batches all of the Loader's iterators together have yielded."""
        self.was_moved = False
        """Whether a resume has set the position of this Loader although it is outside the State."""
        self.served_several_steps = False
        """Whether more than one step has called `iter()` or drawn a batch."""
        self._in_loop = False
        self._keeps_iterators = False
        """Whether the script uses one iterator in several steps, for a Loader outside the State."""
        self._loaded = threading.Event()
        """An event that holds prefetching threads back while `join` loads the position."""
        self._loaded.set()
        self._relay = ThreadRelay(self._receive)
        self._heap_searches: dict[Any, HeapSearch] = {}
        """The wrappers, such as `enumerate`, that earlier epochs found, by place in the script."""
        self._iterators: MutableMapping[Pass, Callable[[], Any]] = weakref.WeakKeyDictionary()
        """A weak reference to the generator that each `iter(loader)` has returned to the script."""
        self._around_join: set[tuple[int, int]] = set()
        """The stack frames that called `join`, which do not help to identify an `iter()` call."""
        self._other_thread = False
        """Whether a thread other than the training thread has asked for a batch."""
        self._seen_to_end: Pass | None = None
        """The `iter(loader)` whose end the training thread has met, if no batch has come since."""
        self._epoch_start = EpochStart()
        self._checks = LoopChecks(self._epoch_start)
        self.restart(Position(0, source.first), {})

    def restart(self, origin: Position, saved: Mapping[str, Any]) -> None:
        """Forgets all earlier iterators, and makes the next `iter(loader)` start at `origin`.

        `saved` is what `describe` returned about the script's loop at that position.
        """
        self._saved = dict(saved)
        self._passes = Passes(origin, self._next_epoch)
        self._has_trained = saved.get("has_trained", bool(saved))
        self._passes.peek_sites = set(saved.get("looks", ()))
        self._prefetch: PrefetchTracker[Position] = PrefetchTracker(
            saved.get("ahead"), saved.get("per_step", 1)
        )
        self._received: Pass | None = None
        """The `iter(loader)` from which the training thread last received a batch for its steps."""
        self._checks.restart(saved)

    def on_join(self) -> None:
        """Starts to follow the steps, and forgets the `iter()` calls that every start repeats."""
        latest = self._passes.current
        self._checks.on_join(latest, self._other_thread and latest is not self._seen_to_end)
        self.restart(self._passes.origin, self._saved)
        self.joined, self._relay = True, ThreadRelay(self._receive)
        self._around_join = {(id(each), each.f_lasti) for each in script.stack()}
        self._loaded.clear()
        current_job.after_join(self._after_join)

    def _after_join(self) -> None:
        """Checks the dataset after the checkpoint's load, and releases prefetching threads."""
        try:
            self._source.after_join()
            self._epoch_start.after_join()
        finally:
            self._loaded.set()

    def loop_starts(self) -> None:
        """Notes that the training loop begins, after the code that runs again at every start."""
        self._in_loop = True
        if self.joined:
            self._passes.forget_evaluation()
            self._epoch_start.loop_starts()

    def _now(self) -> tuple[int | None, bool]:
        """Returns the job's step count, and whether the training loop has begun."""
        return current_job.step(), self._in_loop

    def _next_epoch(self, last: Position, ran_out: bool = False) -> Position:
        """Returns the start of the epoch after the epoch that has ended at `last`."""
        return Position(last.epoch + 1, self._source.next_epoch(last.epoch, last.cursor, ran_out))

    def iterate(self, finish: Callable[[Any, Position], Any]) -> Generator[Any, None, None]:
        """Returns the iterator for a new `iter(loader)`, whose batches each go through `finish`."""
        frames = [f for f in script.stack() if (id(f), f.f_lasti) not in self._around_join]
        site = script.site(frames)
        with self._lock:
            passes = self._passes
            in_set_up = not (passes.any_step or current_job.is_in_an_iteration())
            if in_set_up and site in self._saved.get("looks", ()):
                return self._repeat_peek(finish)
            pass_ = self._begin(site, ScriptLoop(self._heap_searches))
        iterator = self._run(passes, pass_, finish)
        self._iterators[pass_] = weakref.ref(iterator)
        return iterator

    def _begin(self, site: int, script_loop: ScriptLoop, must_give: bool = False) -> Pass:
        """Returns the record of a new `iter(loader)`, which takes over the Loader's position.

        `site` identifies the call in the script. With `must_give`, the new iterator has to yield a
        batch, so it starts the next epoch if the current epoch has none left.
        """
        step, old = current_job.step(), self._passes.current
        if old and self._relay.threaded and old is self._received is not self._seen_to_end:
            # The epoch ends where the steps have left it, not wherever its thread has got to.
            old.end, old.after = "dropped", self._next_epoch(self._prefetch.position(step or 0)[0])
        # A script that counts an epoch's batches itself never asks for the one after the last.
        at_end = old is not None and not old.end and self._source.at_end(old.last.cursor)
        used_up = at_end and (must_give or bool(old and old.started and not self.joined))
        if step is None and not self.joined and old and old.last.batches > old.start.batches + 1:
            used_up = True  # no job counts the steps, and this was more than a peek at one batch
        pass_ = self._passes.begin(site, step, torch.is_grad_enabled(), used_up)
        pass_.loop, pass_.made_at = script_loop, self._now()
        self._has_trained |= pass_.trains and self.joined
        self.served_several_steps |= bool(old and old.made_at and old.made_at[0] != step)
        pass_.follows_unused = bool(old and at_end and not old.started and not used_up)
        if old and pass_.previous is old and (old.end or old.site == site):
            resumed_at = old.start.batches if old.start is self._passes.origin else 0
            if self.joined and (old.fed_a_step or resumed_at) and not self._relay.threaded:
                self._checks.compare_epoch_lengths(old, resumed_at)
        return pass_

    def _repeat_peek(self, finish: Callable[[Any, Position], Any]) -> Generator[Any, None, None]:
        """Yields epoch 0 from its start, and leaves the Loader's position alone.

        It is for a call such as `next(iter(loader))` before the training loop, which has to get the
        same batches after a resume as at the run's first start.
        """
        start = Position(0, self._source.first)
        for batch, cursor in self._source.read(0, start.cursor, ReadMode(aside=True)):
            yield finish(batch, Position(0, cursor))

    def _run(
        self, passes: Passes, pass_: Pass, finish: Callable[[Any, Position], Any]
    ) -> Generator[Any, None, None]:
        """Yields the batches of one `iter(loader)`, as the generator that the script holds.

        Its body runs only at the first request for a batch, which may be long after `iter()`, so it
        first checks where it has to start by now. If it continues a resumed epoch, counters around
        it such as `enumerate` are restored. It yields nothing if the saved loop was about to end.
        If it turns out to be an evaluation, it reads the next epoch and leaves the saved position
        alone. Each batch, and the end of the iteration, is reported to `_receive` in the training
        thread.
        """
        if not self._relay.on_training_thread:
            self._loaded.wait()
        iterator = self._iterators[pass_]
        with self._lock:
            now = self._passes.current
            # It was made before the position was loaded, or before a peek, and starts only now.
            is_late = now is None or (now is not pass_ and now.end and not now.fed_a_step)
            # The script has renewed its iterator at the epoch's end, and calls next() on it.
            must_give = now is pass_ and pass_.follows_unused and script.calls_next()
            if is_late or must_give:
                passes, pass_ = self._passes, self._begin(pass_.site, pass_.loop, must_give)
                self._iterators[pass_] = iterator
        is_exiting = sys.is_finalizing  # by then this module's names may be gone
        continues = pass_.start is passes.origin and bool(pass_.start.batches)
        saved = self._saved.get("loop") if continues else None
        pass_.loop.expect(saved)
        if not self._may_continue(passes, pass_):
            return
        if saved and _is_an_evaluation(pass_, saved):
            passes.set_aside(pass_)
            continues, saved = False, None
        if self.joined and not passes.any_step and pass_.loop.statement and pass_.trains:
            self._epoch_start.first_batch(bool(saved and saved["in_its_loop"]))
        if saved and saved["ends"]:
            pass_.fed_a_step = passes.any_step = True
            self._finish(passes, pass_, None)
            return
        mode = self._choose_read_mode(pass_, continues)
        batches = self._source.read(pass_.start.epoch, pass_.start.cursor, mode)
        try:
            with contextlib.closing(batches):
                for batch, cursor in batches:
                    pass_.last = Position(pass_.start.epoch, cursor, pass_.last.batches + 1)
                    batch, self.drawn = finish(batch, pass_.last), self.drawn + 1
                    self._relay.send([_Event(pass_, pass_.last, batch)])
                    yield batch
                    if self.was_moved and passes is not self._passes:
                        break
                    if not self._may_continue(passes, pass_):
                        return
        except GeneratorExit:
            if not is_exiting():
                self._finish(passes, pass_, None)
            raise
        if self.was_moved and passes is not self._passes:
            yield from self.iterate(finish)  # the script has kept this iterator from its set-up
            return
        if saved and saved["in_its_loop"] and pass_.trains:
            # The epoch fed steps before the checkpoint, even if no batch was left after it.
            pass_.fed_a_step = passes.any_step = True
        self._finish(passes, pass_, self._next_epoch(pass_.last, ran_out=True))

    def _choose_read_mode(self, pass_: Pass, continues: bool) -> ReadMode:
        """Decides how to read the dataset for an iterator, and notes whether a loop draws from it.

        `continues` says whether the iterator yields the rest of a resumed epoch.
        """
        threaded = not self._relay.on_training_thread
        is_a_loop = bool(threaded or pass_.loop.statement or script.is_looping())
        pass_.is_looped_over = is_a_loop and not threaded
        return ReadMode(
            aside=pass_.is_aside or pass_.interrupts(pass_.previous),
            threaded=threaded,
            is_training_loop=self.joined and pass_.trains and is_a_loop,
            feeds_steps=lambda: self.joined and (pass_.fed_a_step or (continues and pass_.trains)),
        )

    def _may_continue(self, passes: Passes, pass_: Pass) -> bool:
        """Returns whether one of the Loader's iterators may yield another batch.

        The answer is no for the prefetching thread of an epoch that the script has left. Any other
        iterator that a later `iter()` or a load has replaced raises `UsageError`.
        """
        on_training_thread = self._relay.on_training_thread
        if on_training_thread:
            steps.before_batch()
        else:
            self._other_thread = True
        with self._lock:
            if not on_training_thread and passes.current is not pass_:
                return False  # the thread of an epoch that the script has left
            if passes is not self._passes or not passes.may_continue(pass_, current_job.step()):
                raise self._checks.stale_iterator_error(pass_)
        if not self.joined and pass_.made_at != self._now():
            self._keeps_iterators = self.served_several_steps = True
        self._inspect(pass_)
        return True

    def _inspect(self, pass_: Pass) -> None:
        """Examines the code that is waiting for a batch, until the script's loop has been found."""
        if not self.joined or not pass_.loop.wants_inspection():
            return
        on_training_thread = self._relay.on_training_thread
        pass_.loop.inspect(self._iterators[pass_], on_training_thread)
        self._checks.require_no_cycle(pass_.loop)
        if pass_.last is pass_.start and not self._passes.any_step and on_training_thread:
            self._checks.inspect_first_draw()

    def _finish(self, passes: Passes, pass_: Pass, after: Position | None) -> None:
        """Records that an iterator has ended, and tells the training thread.

        `after` is the next epoch's start if the iterator ran out, and `None` if it was left early.
        """
        passes.finish(pass_, after)
        if passes is self._passes and pass_.after:
            self._relay.send([_Event(pass_, pass_.after, is_end=True)])

    def _receive(self, events: list[_Event]) -> None:
        """Counts the batches and the ends of epochs that have just reached the training thread."""
        step = current_job.step() or 0
        for event in events:
            pass_ = event.pass_
            if not event.is_end and pass_.trains and torch.is_grad_enabled():
                recorder.saw_batch(event.batch)
            self._seen_to_end = pass_ if event.is_end else None
            if not self.joined or pass_.is_aside or (event.is_end and pass_ is not self._received):
                continue
            if self._relay.threaded:
                self._inspect(pass_)
            if pass_ is not self._received:
                if pass_.interrupts(self._received):
                    continue  # a peek in the middle of an epoch
                if not self._passes.any_step and pass_.start is self._passes.origin:
                    self._prefetch = PrefetchTracker(self._prefetch.depth, self._prefetch.per_step)
                self._received = pass_
                self._prefetch.begin_pass(pass_.start)
            if event.is_end:
                self._prefetch.ended(event.position, step)
            else:
                self._prefetch.drew(event.position, step, event.batch)
        if self._prefetch.contradicted:
            self._prefetch.contradicted = False
            self._checks.report_changed_prefetch_depth()

    def is_open(self) -> bool:
        """Returns whether the latest iterator was made with gradients on, and is partly read."""
        pass_ = self._passes.current
        return pass_ is not None and pass_.started and pass_.trains and not pass_.end

    def check_first_step(self) -> None:
        """Raises `UsageError` if a resume could not continue what the first step has done."""
        pass_ = self._passes.feeding(current_job.step())
        if self.joined:
            self._checks.check_first_step(pass_, self._relay)
            if pass_ and pass_.started:
                self._prefetch.first_step_ends()

    def epoch(self) -> int:
        """Returns the epoch of the batches that the steps are using."""
        self._checks.script_reads_epoch = True
        return self._position(saving=False)[0].epoch

    def used(self) -> Position:
        """Returns the position after the last batch that the steps have used."""
        return self._position(saving=False)[0]

    def end_epoch(self) -> None:
        """Goes to the start of the next epoch, unless no batch of this epoch has been used."""
        if (position := self.used()).batches:
            self.restart(self._next_epoch(position), {})

    def next_start(self) -> Position:
        """Returns the position of the next batch of a Loader that feeds no training step."""
        pass_ = self._passes.current
        if pass_ is None or not pass_.started:
            return pass_.start if pass_ else self._passes.origin
        if pass_.after:
            return pass_.after
        # An iterator that a variable still holds may be replaced by the next evaluation.
        goes_on = pass_.is_looped_over or self._keeps_iterators or pass_.start.batches
        return pass_.last if goes_on else self._next_epoch(pass_.last)

    def _position(self, saving: bool) -> tuple[Position, Pass | None]:
        """Returns the position after the used batches, and their `iter()` if it is still open.

        Without a prefetcher, that is the position after the last batch drawn for the steps. With a
        prefetcher, it lies as many batches earlier as are held back. It moves to the next epoch
        once the script has left its loop over the batches. `saving` says that the position is for a
        checkpoint, which in a few cases must already be in the next epoch.
        """
        step = current_job.step()
        with self._lock:
            position, pass_ = self._passes.position(step), self._passes.feeding(step)
            now = self._passes.current
        if saving and not self.joined and now and now.end == "dropped" and not now.fed_a_step:
            return now.last, None  # without a job, nothing says that these batches were not used
        if saving and self.joined and step and now and now.after and not self._has_trained:
            return now.after, None  # an evaluation that no step has followed yet
        threaded, prefetch = self._relay.threaded, self._prefetch
        if not self.joined or not (threaded or prefetch.ahead(step or 0)):
            return position, pass_ if pass_ and position is pass_.last else None
        pass_ = self._received
        if pass_ is None or not (threaded or pass_.fed_a_step):
            return self._passes.origin if pass_ is None else position, None
        used, after = prefetch.position(step or 0)
        statement = pass_.loop.statement
        inside = bool(statement.running_in()) if statement else current_job.is_counting_a_step()
        if inside and not (threaded and after and not prefetch.ahead(step or 0)):
            return (
                (after, None) if saving and after and self._checks.needs_a_batch else (used, pass_)
            )
        if after is None and statement and pass_.loop.owns_iterator:
            after = self._next_epoch(used)
        return (after, None) if after else (used, pass_)

    def describe(self) -> tuple[Position, dict[str, Any]]:
        """Returns the position for a checkpoint, and what a resume must know of the loop."""
        position, pass_ = self._position(saving=True)
        if not self.joined:
            return position, {}
        script_loop = self._saved.get("loop") if position is self._passes.origin else None
        if pass_ is not None and position.epoch == pass_.start.epoch and not script_loop:
            script_loop = pass_.loop.describe(position.batches)
            script_loop |= {
                "site": pass_.site,
                "trains": pass_.trains,
                "by_next": not pass_.loop.statement,
            }
            if script_loop["ends"] and self._checks.needs_a_batch:
                position, script_loop = self._next_epoch(position), None
        step = current_job.step() or 0
        ahead = self._prefetch.ahead(step) if self._received else self._prefetch.depth
        return position, {
            "loop": script_loop,
            "looks": sorted(self._passes.peek_sites),
            "ahead": ahead,
            "per_step": self._prefetch.per_step,
            "lengths": self._checks.last_epoch_length,
            "has_trained": self._has_trained,
        }


def _is_an_evaluation(pass_: Pass, saved: Mapping[str, Any]) -> bool:
    """Returns whether a resume's first `iter(loader)` is an evaluation, not the saved epoch."""
    if saved.get("site", pass_.site) == pass_.site:
        return False
    # An edit changes the site too, so the pass must also be of another kind.
    has_its_own_loop = bool(pass_.loop.statement and pass_.loop.owns_iterator)
    return bool((saved["trains"] and not pass_.trains) or (saved["by_next"] and has_its_own_loop))
