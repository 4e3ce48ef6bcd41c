"""Tracks a Loader's iterators, and which of their batches the steps have used."""

from __future__ import annotations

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
from laststep.torch._loop.epoch_count import EpochCount
from laststep.torch._loop.epoch_start import EpochStart
from laststep.torch._loop.passes import Pass, Passes, Position
from laststep.torch._loop.prefetch import PrefetchTracker
from laststep.torch._loop.thread_relay import ThreadRelay
from laststep.torch._sources.interface import Source


@dataclass(frozen=True)
class _Event:
    """A message to the training thread that a Loader's iterator has yielded `batch` or ended."""

    pass_: Pass
    position: Position
    batch: Any = None
    is_end: bool = False


class PassTracker:
    """Follows the iterators of one Loader, and knows the position that a checkpoint must hold.

    That position is not simply after the last batch yielded, since a script may look at batches
    without training on them, prefetch them, or leave an epoch early. Prefetchers, and counters such
    as `enumerate`, are followed only for a Loader that a `State` holds. A framework that saves the
    Loader itself allows for its own prefetching.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.first = source.first
        """The cursor at the start of the first epoch."""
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
        self._state: Callable[[], Any] = lambda: None
        """A weak reference to the State that has joined, since a process may run several jobs."""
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
        """Forgets all of the Loader's iterators, and makes the next `iter()` start at `origin`.

        `saved` is the checkpoint's record of the script's loop, which is the second result of
        `describe`. It is empty if there is none.
        """
        self._saved = dict(saved)
        self._passes = Passes(origin, self.next_epoch)
        self._has_trained = saved.get("has_trained", bool(saved))
        self._passes.peek_sites = set(saved.get("looks", ()))
        self._prefetch: PrefetchTracker[Position] = PrefetchTracker(
            saved.get("ahead"), saved.get("per_step", 1)
        )
        self._received: Pass | None = None
        """The `iter(loader)` from which the training thread last received a batch for its steps."""
        self._checks.restart(saved)
        self._epochs = EpochCount(saved.get("epochs"))

    def on_join(self) -> None:
        """Starts to track which batches the training steps use, when `laststep.join` is called.

        Any `iter(loader)` from before `join` is forgotten, since that code runs again in every
        attempt. Prefetching threads are held back until the checkpoint is loaded.
        """
        latest = self._passes.current
        self._checks.on_join(latest, self._other_thread and latest is not self._seen_to_end)
        self.restart(self._passes.origin, self._saved)
        self.joined, self._relay = True, ThreadRelay(self._receive)
        self._around_join = {(id(each), each.f_lasti) for each in script.stack()}
        self._loaded.clear()
        current_job.after_join(self._after_join)

    def _after_join(self) -> None:
        """Checks that the dataset is usable, once `laststep.join` has loaded any checkpoint.

        It also records the state that the script starts from, and unblocks the prefetching threads
        that have been waiting for the load.
        """
        self._state = weakref.ref(current_job.state())
        try:
            self._source.after_join()
            self._epoch_start.after_join()
        finally:
            self._loaded.set()

    def loop_starts(self) -> None:
        """Notes that the script has finished its set-up code and is entering its training loop.

        An evaluation that has read the Loader during the set-up then does not count as an epoch.
        """
        self._in_loop = True
        if self.joined:
            self._passes.forget_evaluation()
            self._epoch_start.loop_starts()
        if self.joined and self._state() is current_job.state():
            self._source.loop_starts()
            self._epochs.loop_starts()

    def _now(self) -> tuple[int | None, bool]:
        """Returns the job's step count, and whether the training loop has begun."""
        return current_job.step(), self._in_loop

    def next_epoch(self, last: Position, ran_out: bool = False) -> Position:
        """Returns the position at the start of the next epoch, given the `last` one of this epoch.

        `ran_out` says whether this epoch was read to its end, as opposed to being left early.
        """
        return Position(last.epoch + 1, self._source.next_epoch(last.epoch, last.cursor, ran_out))

    def register(self) -> tuple[Passes, Pass] | None:
        """Registers the script's call of `iter(loader)`, and returns its record with its `Passes`.

        The result is `None` for a peek before training that a resumed script makes again.
        """
        frames = [f for f in script.stack() if (id(f), f.f_lasti) not in self._around_join]
        site = script.site(frames)
        with self._lock:
            passes = self._passes
            in_set_up = not (passes.any_step or current_job.is_in_an_iteration())
            if in_set_up and site in self._saved.get("looks", ()):
                return None
            pass_ = self._begin(site, ScriptLoop(self._heap_searches))
            if self.joined and not passes.any_step and pass_.trains:
                self._epochs.note_loops(frames)
            return passes, pass_

    def follow(self, pass_: Pass, iterator: Generator[Any, None, None]) -> None:
        """Notes the generator that the script holds for `pass_`, to find its loop by that later."""
        self._iterators[pass_] = weakref.ref(iterator)

    def settle(self, passes: Passes, pass_: Pass) -> tuple[Passes, Pass]:
        """Returns the records that hold for an iterator at its first `next()`.

        That call may come long after `iter()`, so they may differ from what `register` returned.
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
        return passes, pass_

    @property
    def saved_loop(self) -> Mapping[str, Any] | None:
        """The checkpoint's record of the loop that was interrupted, if there was one."""
        return self._saved.get("loop")

    @property
    def on_training_thread(self) -> bool:
        """Whether the caller is the training thread, and not one that prefetches."""
        return self._relay.on_training_thread

    def is_moved_since(self, passes: Passes) -> bool:
        """Returns whether a resume has moved this Loader, outside the State, and ended `passes`."""
        return self.was_moved and passes is not self._passes

    def before_first_batch(self, passes: Passes, pass_: Pass, is_in_its_loop: bool) -> None:
        """Has the code at the top of an epoch checked, if `pass_` is the attempt's first epoch."""
        if self.joined and not passes.any_step and pass_.loop.statement and pass_.trains:
            self._epoch_start.first_batch(is_in_its_loop)

    def note_batch(self, pass_: Pass, batch: Any) -> None:
        """Records that `pass_` is about to yield `batch`, and tells the training thread."""
        self.drawn += 1
        self._relay.send([_Event(pass_, pass_.last, batch)])

    def _begin(self, site: int, script_loop: ScriptLoop, must_give: bool = False) -> Pass:
        """Registers a new `iter(loader)` as the Loader's current iterator, and returns its record.

        `site` identifies the line of the script that made the call. With `must_give`, the iterator
        may not be empty, so it starts the next epoch if the current epoch has no batch left.
        """
        step, old = current_job.step(), self._passes.current
        if old and self._relay.threaded and old is self._received is not self._seen_to_end:
            # The epoch ends where the steps have left it, not wherever its thread has got to.
            old.end, old.after = "dropped", self.next_epoch(self._prefetch.position(step or 0)[0])
        # A script that counts an epoch's batches itself never asks for the one after the last.
        at_end = old is not None and not old.end and self._source.at_end(old.last.cursor)
        used_up = at_end and (must_give or bool(old and old.started and not self.joined))
        if step is None and not self.joined and old and old.last.batches > old.start.batches + 1:
            used_up = True  # no job counts the steps, and this was more than a peek at one batch
        pass_ = self._passes.begin(site, step, torch.is_grad_enabled(), used_up)
        pass_.loop, pass_.made_at = script_loop, self._now()
        self._epochs.note_iterator(pass_)
        self._has_trained |= pass_.trains and self.joined
        self.served_several_steps |= bool(old and old.made_at and old.made_at[0] != step)
        pass_.follows_unused = bool(old and at_end and not old.started and not used_up)
        if old and pass_.previous is old and (old.end or old.site == site):
            resumed_at = old.start.batches if old.start is self._passes.origin else 0
            if self.joined and (old.fed_a_step or resumed_at) and not self._relay.threaded:
                self._checks.compare_epoch_lengths(old, resumed_at)
        return pass_

    def may_continue(self, passes: Passes, pass_: Pass) -> bool:
        """Returns whether the iterator that `pass_` records may yield another batch.

        Only the Loader's current iterator may. One that a later `iter()` or a loaded checkpoint has
        replaced raises `UsageError`, except that a leftover prefetching thread just gets `False`.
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
        """Looks on the stack for the script's `for` loop over an iterator, unless it is known.

        On the way it restores any `enumerate` or the like, and refuses `itertools.cycle`.
        """
        if not self.joined or not pass_.loop.wants_inspection():
            return
        on_training_thread = self._relay.on_training_thread
        pass_.loop.inspect(self._iterators[pass_], on_training_thread)
        self._checks.require_no_cycle(pass_.loop)
        if pass_.last is pass_.start and not self._passes.any_step and on_training_thread:
            self._checks.inspect_first_draw()

    def finish(self, passes: Passes, pass_: Pass, after: Position | None) -> None:
        """Records that the iterator `pass_` has ended, and tells the training thread.

        `after` is the position at which the next epoch starts if the iterator was read to its end.
        It is `None` if the script has left the iterator early.
        """
        passes.finish(pass_, after)
        if passes is self._passes and pass_.after:
            self._relay.send([_Event(pass_, pass_.after, is_end=True)])

    def _receive(self, events: list[_Event]) -> None:
        """Records that batches, or the end of an epoch, have reached the training thread.

        With a prefetching thread, that is later than when the Loader yielded them. The position for
        a checkpoint is worked out from these records.
        """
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
        """Returns whether the script seems to be in the middle of a training epoch of this Loader.

        That is so if its latest iterator was made outside `no_grad`, was started and has not ended.
        """
        pass_ = self._passes.current
        return pass_ is not None and pass_.started and pass_.trains and not pass_.end

    def check_first_step(self) -> None:
        """Raises `UsageError` if the script uses the Loader in a way that a resume cannot continue.

        It is called after the attempt's first step, and also estimates how many batches the script
        prefetches.
        """
        pass_ = self._passes.feeding(current_job.step())
        if self.joined:
            self._checks.check_first_step(pass_, self._relay)
            if pass_ and pass_.started:
                self._prefetch.first_step_ends()
                if not (pass_.end or self._checks.script_reads_epoch):
                    self._epochs.check(pass_)

    def epoch(self) -> int:
        """Returns the epoch of the batches that the steps are using."""
        self._checks.script_reads_epoch = True
        return self._position(saving=False)[0].epoch

    def used(self) -> Position:
        """Returns the position after the last batch that the steps have used."""
        return self._position(saving=False)[0]

    def end_epoch(self) -> None:
        """Moves the Loader on to its next epoch, unless it is at the start of an epoch."""
        if (position := self.used()).batches:
            self.restart(self.next_epoch(position), {})

    def next_start(self) -> Position:
        """Returns the position at which a Loader outside the State will go on reading.

        Such a Loader, as for validation, is not trained on, so every batch that it has yielded
        counts as used.
        """
        pass_ = self._passes.current
        if pass_ is None or not pass_.started:
            return pass_.start if pass_ else self._passes.origin
        if pass_.after:
            return pass_.after
        # An iterator that a variable still holds may be replaced by the next evaluation.
        goes_on = pass_.is_looped_over or self._keeps_iterators or pass_.start.batches
        return pass_.last if goes_on else self.next_epoch(pass_.last)

    def _position(self, saving: bool) -> tuple[Position, Pass | None]:
        """Returns the position after the last batch that was trained on, with its `Pass`.

        The `Pass` is the record of the `iter(loader)` that is being read. Batches that a prefetcher
        still holds do not count. Once the script has left its loop over the batches, the result is
        the start of the next epoch and `None`. `saving` says that the position is for a checkpoint,
        which in a few more cases has to be in the next epoch.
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
            after = self.next_epoch(used)
        return (after, None) if after else (used, pass_)

    def describe(self) -> tuple[Position, dict[str, Any]]:
        """Returns the Loader's position for a checkpoint, and a record of the script's loop.

        The record holds facts such as the count of an `enumerate` and the number of prefetched
        batches. A resume gives both results to `restart`.
        """
        position, pass_ = self._position(saving=True)
        if not self.joined:
            return position, {}
        script_loop = self._saved.get("loop") if position is self._passes.origin else None
        is_resuming = bool(script_loop and not script_loop.get("by_next"))
        if pass_ is not None and position.epoch == pass_.start.epoch and not script_loop:
            script_loop = pass_.loop.describe(position.batches)
            script_loop |= {
                "site": pass_.site,
                "trains": pass_.trains,
                "by_next": not pass_.loop.statement,
            }
            if script_loop["ends"] and self._checks.needs_a_batch:
                position, script_loop = self.next_epoch(position), None
        step = current_job.step() or 0
        ahead = self._prefetch.ahead(step) if self._received else self._prefetch.depth
        return position, {
            "loop": script_loop,
            "epochs": self._epochs.describe(pass_ if script_loop else None, is_resuming),
            "looks": sorted(self._passes.peek_sites),
            "ahead": ahead,
            "per_step": self._prefetch.per_step,
            "lengths": self._checks.last_epoch_length,
            "has_trained": self._has_trained,
        }
