"""Implements `job.steps()`, which counts the iterations and detects how the loop is left."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from laststep._adapters.base import jax_tree
from laststep._loop import bytecode, frames, sequences, wrappers
from laststep.errors import UsageError

if TYPE_CHECKING:
    from laststep.job import Job

SECOND_LOOP = (
    "a job has one loop: call job.steps() once and iterate over it once. For several epochs or "
    "phases, write the loops yourself, with job.advance() and job.finish()"
)
_LOADER_FIRST = (
    "zip() takes the next item before job.steps() can count and save the last step, so a resume "
    "would go on with another. Put the steps first: for step, batch in zip(job.steps(n), loader)"
)
_SLICED = (
    "islice() around job.steps() counts from zero again after a resume, so the job would train too "
    "many steps. Remove it, and give the limit to job.steps()"
)

_loop_after_loader: weakref.ref[Loop] | None = None
"""The current loop if it may be `zip(loader, job.steps(n))`, with the loader first, or `None`."""


def before_batch() -> None:
    """Tells `job.steps()` that a data loader is about to fetch a batch, or to end its epoch.

    In `zip(loader, job.steps(n))` the loader is asked first, so the finished step must be counted
    here, before the loader moves on. The call may therefore save, or raise `Interrupted`.
    """
    if _loop_after_loader is not None and (loop := _loop_after_loader()):
        loop.before_batch(sys._getframe(1))


class Steps:
    """The iterable that `job.steps()` returns. It can be iterated over only once.

    It is not itself a generator, so that only the `for` statement holds the generator. A `break`
    then drops that at once, even if a variable or a progress bar holds this object.
    """

    def __init__(self, loop: Loop, remaining: int | None) -> None:
        self._loop: Loop | None = loop
        self._remaining = remaining
        self._manual_iterator: Iterator[int] | None = None

    def __iter__(self) -> Iterator[int]:
        return self._iterator(wrapped=not bytecode.is_plain_for(sys._getframe(1)), manual=False)

    def __next__(self) -> int:
        self._manual_iterator = self._manual_iterator or self._iterator(wrapped=False, manual=True)
        return next(self._manual_iterator)

    def __len__(self) -> int:
        if self._remaining is None:
            raise TypeError("a loop without a total has no length")
        return self._remaining

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        # A progress bar never calls `iter()` if the loader before it in a `zip` is empty.
        if self._loop is not None and not sys.is_finalizing():
            self._loop.dropped(sys._getframe().f_back)

    def _iterator(self, wrapped: bool, manual: bool) -> Iterator[int]:
        """Returns the generator of step numbers. Raises `UsageError` on a second call.

        The generator is already started, so that it notices being freed even before its first step.
        `Loop.run` explains the arguments.
        """
        loop, self._loop = self._loop, None
        if loop is None:
            raise UsageError(SECOND_LOOP)
        steps = loop.run(wrapped, manual)
        loop.iterator = weakref.ref(steps)
        next(steps)  # a generator that has not been started runs no code when it is dropped
        return steps


class Loop:
    """Runs `job.steps()`: yields each step number, counts the step, and finishes the job.

    The loop may end in three ways. The job is done, and the generator returns. The script drops the
    generator, and `dropped` finishes the job unless an exception was the cause. Or the script
    leaves the loop but still holds the generator, which `catch_up` finds out at its next call of
    the job.
    """

    def __init__(self, job: Job, state: object, creator: FrameType, *, resumable: bool) -> None:
        global _loop_after_loader
        self._job, self._resumable = job, resumable
        self._creators = [frames.position(each) for each in frames.stack(creator)]
        self._thread, self._pid = threading.get_ident(), os.getpid()
        self._updates = _UpdateDetector(state)
        self.iterator: Callable[[], object] = lambda: None
        """A weak reference to the generator that yields the step numbers, once there is one."""
        self._last_step_was_used: bool | None = None
        """Whether the loop's body will have run the last step yielded, if a `zip` ends the loop.

        It is `None` if the order of the `zip`'s inputs does not tell.
        """
        self._ends_with_wrapper = False
        """Whether only a wrapper such as `zip` holds the steps' iterator, so both end together."""
        self._statement: frames.Position | None = None
        """The script's `for` statement over the steps, or `None` if it calls `next` itself."""
        self._asked_from: list[frames.Position] = []
        """The call stack that asked `job.steps()` for its first step, which is empty until then."""
        self._uncounted_step: int | None = None
        """The step that the body is training and the job has not counted yet, or `None`."""
        self._loader_came_first = False
        self._searched: set[object] = set()
        """The call stacks from which the heap has been searched for a `zip` already."""
        self._running = False
        _loop_after_loader = weakref.ref(self)

    @property
    def in_iteration(self) -> bool:
        """Returns whether `job.steps()` has yielded a step that the job has not counted yet."""
        return self._uncounted_step is not None

    def run(self, wrapped: bool, manual: bool) -> Generator[int, None, None]:
        """Yields the step numbers, and counts each step when the script asks for the next one.

        The first value is a dummy with which `Steps` starts the generator. `wrapped` says that
        something such as `zip` may stand between the `for` statement and the steps. `manual` says
        that the script calls `next` itself, so freeing the generator does not finish the job.
        """
        rank = self._job._rank  # read directly, since the job's properties slow each step down
        try:
            yield -1
            self._start(sys._getframe(), wrapped)
            while rank.end is None:
                self._uncounted_step = step = rank.step
                self._updates.reset()
                yield step
                self._count()
        except GeneratorExit:
            if not (manual or sys.is_finalizing()):
                self.dropped(sys._getframe().f_back)
            raise
        finally:
            self._running, self._uncounted_step = False, None
            self._updates.stop_watching()

    def _start(self, frame: FrameType, wrapped: bool) -> None:
        """Inspects the script's `for` loop at its first step, and fast-forwards zipped lists.

        Raises `UsageError` for a loop that would resume with the wrong data or step count. That is
        one with `islice` around `job.steps()`, or a `zip` that has anything but a single laststep
        loader ahead of `job.steps()`.
        """
        global _loop_after_loader
        self._asked_from = [frames.position(each) for each in frames.stack(frame.f_back)]
        self._statement = bytecode.for_statement(frame.f_back)
        found = wrappers.find(frame) if wrapped else wrappers.Wrappers()
        self._last_step_was_used = found.last_step_was_used
        # One reference is the wrapper's, and one is the argument.
        self._ends_with_wrapper = not found.shared and sys.getrefcount(self.iterator()) <= 2
        loader_counts = (
            self._loader_came_first
            and self._statement is not None
            and (len(found.before), len(found.after)) == (1, 0)
        )
        if not loader_counts:
            _loop_after_loader = None
        if self._resumable and not self._job.done:
            if found.sliced:
                raise UsageError(_SLICED)
            if found.before and (not loader_counts or any(sequences.cursors(found.before[0]))):
                raise UsageError(_LOADER_FIRST)
            # A loader restores what counts its batches.
            has_loader = found.before or not all(any(sequences.cursors(x)) for x in found.after)
            enumerators = () if has_loader else found.enumerators
            self._job._checkpointer.sequences.move_to(self._job.step, found.after, enumerators)
        self._job._begin_loop(self._asked_from)
        self._updates.watch()
        self._running = True

    def _count(self) -> None:
        """Calls `job.advance()` for the iteration that has just ended, if not yet called."""
        step, self._uncounted_step = self._uncounted_step, None
        rank = self._job._rank
        if step is not None and rank.end is None:
            if rank.step != step:
                raise UsageError("job.steps() counts the steps: remove job.advance() from it")
            self._job.advance()

    def before_batch(self, frame: FrameType) -> None:
        """Counts the finished step when `zip(loader, job.steps(n))` asks the loader for a batch."""
        if (threading.get_ident(), os.getpid()) != (self._thread, self._pid):
            return
        if not self._asked_from:
            if self._is_in_a_zip(frame):
                self._loader_came_first = True
                self._job._announce_loop()
        elif self._statement and any(map(self._statement.is_at, frames.stack(frame))):
            self._count()

    def _is_in_a_zip(self, frame: FrameType) -> bool:
        """Returns whether the loader is being read by `zip(loader, job.steps())`.

        The alternative is that the script's set-up is only looking at a batch. `frame` is the
        loader's frame. Each call stack is examined once, and gives `False` from then on.
        """
        place = tuple((each.f_code, each.f_lasti) for each in frames.stack(frame))
        if place in self._searched:  # the search reads the whole heap
            return False
        self._searched.add(place)
        return bool(wrappers.find(frame).after)

    def dropped(self, frame: FrameType | None) -> None:
        """Makes the final save when the loop ends by `break`, `return` or lack of data.

        It is called when the iterator of `job.steps()` is freed, with the frame that frees it. If
        an exception may have ended the loop, it does nothing.
        """
        if not self._asked_from:
            how = "exhausted" if bytecode.ended_before_first_step(frame, self._creators) else None
        else:
            how = bytecode.departure(frame, self._asked_from)
        if how is not None:
            with exit_on_error():
                self._job._announce_loop()
                self.finish(self._last_step_was_used if how == "exhausted" else None)

    def finish(self, step_was_used: bool | None = None) -> None:
        """Ends the job with a final save, first counting the current iteration if it has trained.

        `step_was_used` says whether the loop's body has run for that iteration. If that is `None`
        and the order of a `zip`'s inputs does not tell, the iteration counts if an optimizer has
        stepped in it.
        """
        if self._uncounted_step != self._job.step:
            self._job._finish("finish")
            return
        if step_was_used is None and self._has_run_out():
            step_was_used = self._last_step_was_used
        self._job._finish_iteration(self._updates.any() if step_was_used is None else step_was_used)

    def _has_run_out(self) -> bool:
        """Returns whether the script's loop has ended because its data ran out.

        That is certain if the script is past the loop, and the loop has no `break` or `return`.
        """
        statement = self._statement
        if statement is None or bytecode.has_break(statement):
            return False
        return self._was_left(sys._getframe())

    def catch_up(self, frame: FrameType) -> None:
        """Makes an overdue save if the script has left its `for` loop without this being noticed.

        That happens when a variable still holds the iterator, so that Python does not free it. If
        the loop's data has run out, this makes the final save. Otherwise it makes any save that
        `job.save` asked for in the last iteration.
        """
        if not self._was_left(frame):
            return
        if self._ends_with_wrapper and self._has_run_out():
            self.finish()
        elif self._job._request is not None:
            self._count()  # as it would be if the script goes on with the iterator

    def _was_left(self, frame: FrameType) -> bool:
        """Returns whether the script is past its `for` loop, and no exception can have ended it.

        `frame` is the frame that runs now. This check is for a loop whose iterator Python has not
        freed, because a variable still holds it.
        """
        return (
            self._running
            and self._statement is not None
            and threading.get_ident() == self._thread
            and sys.exc_info()[0] is None
            and bytecode.is_outside(self._statement, frame)
            and not bytecode.may_swallow_exception(self._asked_from)
        )


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Prints any exception from the block, and exits the process with code 1."""
    # Python ignores what a finalizer or an exit hook raises, and would exit with code 0.
    try:
        yield
    except BaseException:
        traceback.print_exc()
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)


class _UpdateDetector:
    """Detects whether the current iteration of `job.steps()` has updated the model's weights.

    It sees a PyTorch optimizer's `step`, or an assignment to a JAX state's `value`. This decides
    whether an iteration that is left by `break` counts as a step.
    """

    def __init__(self, state: Any) -> None:
        self._tree_id: Callable[[], int] = lambda: id(jax_tree(state))
        self._stepped, self._first_tree_id = False, 0
        self._hook: Any = None

    def watch(self) -> None:
        """Installs a global hook on PyTorch's optimizers, if PyTorch has been imported."""
        if optimizers := sys.modules.get("torch.optim.optimizer"):
            self._hook = optimizers.register_optimizer_step_post_hook(self._on_step)

    def stop_watching(self) -> None:
        """Removes the global hook that sees each step of a PyTorch optimizer."""
        if self._hook is not None:
            self._hook.remove()

    def reset(self) -> None:
        """Forgets the optimizer updates seen so far, at the start of an iteration."""
        self._stepped, self._first_tree_id = False, self._tree_id()

    def any(self) -> bool:
        """Returns whether an optimizer has stepped or the JAX state changed since `reset`."""
        return self._stepped or self._tree_id() != self._first_tree_id

    def _on_step(self, *_: Any) -> None:
        self._stepped = True  # not a count, on which `torch.compile` would specialise
