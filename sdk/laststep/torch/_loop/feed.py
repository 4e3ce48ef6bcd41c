"""Hands a Loader's batches to the script, and reports each to the Loader's `PassTracker`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Generator, Mapping
from typing import Any

from laststep.torch._introspection import script
from laststep.torch._loop.passes import Pass, Passes, Position
from laststep.torch._loop.tracker import PassTracker
from laststep.torch._sources.interface import Read
from laststep.torch._sources.settings import ReadMode


class Feed:
    """Reads batches with `read` for the script, from where `tracker` says that a pass starts.

    `convert` is called with each loaded batch and its position, and returns what is yielded.
    """

    def __init__(
        self, read: Read, tracker: PassTracker, convert: Callable[[Any, Position], Any]
    ) -> None:
        self._read, self._tracker, self._convert = read, tracker, convert

    def iterate(self) -> Generator[Any, None, None]:
        """Returns the generator that the script gets from `iter(loader)`."""
        registered = self._tracker.register()
        return self._repeat_peek() if registered is None else self.follow(*registered)

    def follow(self, passes: Passes, pass_: Pass) -> Generator[Any, None, None]:
        """Returns the generator for an `iter(loader)` that is registered as `pass_`."""
        iterator = self._run(passes, pass_)
        self._tracker.follow(pass_, iterator)
        return iterator

    def _repeat_peek(self) -> Generator[Any, None, None]:
        """Yields the batches of epoch 0 from its start, without changing the Loader's position.

        This serves a look at the data before training, such as `next(iter(loader))`, which has to
        get the same batches after a resume as it did at the run's first start.
        """
        for batch, cursor in self._read(0, self._tracker.first, ReadMode(aside=True)):
            yield self._convert(batch, Position(0, cursor))

    def _run(self, passes: Passes, pass_: Pass) -> Generator[Any, None, None]:
        """Yields the batches of one `iter(loader)`, and reports each to the training thread.

        This is the generator that the script holds, and `pass_` is its record in `passes`. Its
        starting position is settled only at the first `next()`, which may come long after `iter()`.

        After a resume, it restores the count of any `enumerate` or the like around it, and yields
        nothing if the interrupted loop was about to end. If the script evaluates first, that
        evaluation reads the next epoch, and the rest of the interrupted epoch is kept for training.
        """
        tracker = self._tracker
        passes, pass_ = tracker.settle(passes, pass_)
        is_exiting = sys.is_finalizing  # by then this module's names may be gone
        continues = pass_.start is passes.origin and bool(pass_.start.batches)
        saved = tracker.saved_loop if continues else None
        pass_.loop.expect(saved)
        if not tracker.may_continue(passes, pass_):
            return
        if saved and _is_an_evaluation(pass_, saved):
            passes.set_aside(pass_)
            continues, saved = False, None
        tracker.before_first_batch(passes, pass_, bool(saved and saved["in_its_loop"]))
        if saved and saved["ends"]:
            pass_.fed_a_step = passes.any_step = True
            tracker.finish(passes, pass_, None)
            return
        mode = self._choose_read_mode(pass_, continues)
        batches = self._read(pass_.start.epoch, pass_.start.cursor, mode)
        try:
            with contextlib.closing(batches):
                for batch, cursor in batches:
                    pass_.last = Position(pass_.start.epoch, cursor, pass_.last.batches + 1)
                    batch = self._convert(batch, pass_.last)
                    tracker.note_batch(pass_, batch)
                    yield batch
                    if tracker.is_moved_since(passes):
                        break
                    if not tracker.may_continue(passes, pass_):
                        return
        except GeneratorExit:
            if not is_exiting():
                tracker.finish(passes, pass_, None)
            raise
        if tracker.is_moved_since(passes):
            yield from self.iterate()  # the script has kept this iterator from its set-up
            return
        if saved and saved["in_its_loop"] and pass_.trains:
            # The epoch fed steps before the checkpoint, even if no batch was left after it.
            pass_.fed_a_step = passes.any_step = True
        tracker.finish(passes, pass_, tracker.next_epoch(pass_.last, ran_out=True))

    def _choose_read_mode(self, pass_: Pass, continues: bool) -> ReadMode:
        """Returns the `ReadMode` for one `iter(loader)`: who is reading it, and whether to train.

        `continues` says whether the iterator yields the rest of a resumed epoch. This also notes in
        the iterator's record, `pass_`, whether a loop reads it, as opposed to single `next()`
        calls.
        """
        tracker = self._tracker
        threaded = not tracker.on_training_thread
        is_a_loop = bool(threaded or pass_.loop.statement or script.is_looping())
        pass_.is_looped_over = is_a_loop and not threaded
        return ReadMode(
            aside=pass_.is_aside or pass_.interrupts(pass_.previous),
            threaded=threaded,
            is_training_loop=tracker.joined and pass_.trains and is_a_loop,
            feeds_steps=lambda: (
                tracker.joined and (pass_.fed_a_step or (continues and pass_.trains))
            ),
        )


def _is_an_evaluation(pass_: Pass, saved: Mapping[str, Any]) -> bool:
    """Returns whether an `iter(loader)` after a resume is an evaluation that precedes training.

    Such an iterator must not get the rest of the interrupted epoch. `pass_` is its record, and
    `saved` is the checkpoint's record of the loop that was interrupted.
    """
    if saved.get("site", pass_.site) == pass_.site:
        return False
    # An edit changes the site too, so the pass must also be of another kind.
    has_its_own_loop = bool(pass_.loop.statement and pass_.loop.owns_iterator)
    return bool((saved["trains"] and not pass_.trains) or (saved["by_next"] and has_its_own_loop))
