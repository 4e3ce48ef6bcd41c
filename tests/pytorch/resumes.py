"""Runs a script in this process, with a checkpoint at every step, and resumes it from any."""

import contextlib
import gc
from unittest import mock

import laststep
from laststep.job import Job
from laststep.torch import State
from tests.pytorch.ranks import checkpoint_at


class Attempt:
    """One run of a script, which resumes from step `start` and saves at each step in `saves`."""

    def __init__(self, folder, start=0, saves=()):
        self.folder, self.start, self.saves = folder, start, saves
        self.state = None

    def join(self, exclude=(), **items):
        """Stands in for `laststep.join(State(**items))`, and loads the checkpoint of `start`."""
        self.state = state = State(**items)
        state.exclude(*exclude)

        def begin(job, *arguments, begin=Job._begin_outside):
            begin(job, *arguments)
            if self.start:
                state.load(checkpoint_at(self.folder / str(self.start), self.start))

        with mock.patch.object(Job, "_begin_outside", begin):
            return laststep.join(state, step=self.start)

    def run(self, script, *arguments):
        """Returns the result of `script(join, *arguments)`."""

        def advance(job, advance=Job.advance):
            goes_on = advance(job)
            if job.step in self.saves:
                self.state.save(checkpoint_at(self.folder / str(job.step), job.step)).result()
            return goes_on

        with mock.patch.object(Job, "advance", advance), small_heap():
            return script(self.join, *arguments)


@contextlib.contextmanager
def small_heap():
    """Hides the test runner's objects from searches of the heap, which makes those quick."""
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def calm_and_resumed(folder, script, *arguments, at):
    """Returns a script's undisturbed result, and its result after a resume at each step in `at`."""
    calm = Attempt(folder, saves=at).run(script, *arguments)
    return calm, {step: Attempt(folder, step).run(script, *arguments) for step in at}
