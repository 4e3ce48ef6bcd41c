"""Keeps the host from dispatching steps far ahead of its device.

JAX and CUDA graphs let a loop count some 30 steps that the device has yet to run. A notice's save
comes after all steps that were counted, so with slow steps it would come too late. At the end of a
step, the host therefore waits for the step before it. The device still has this step to work on.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from laststep._adapters.base import jax_tree

Wait = Callable[[], object]
Mark = Callable[[], Wait | None]
"""A function that marks the work dispatched to a device so far.

It returns a function that waits for that work, or `None` if no work is pending.
"""

MARK_SECONDS = 0.2
"""The longest time that several short steps may run with no wait for the device between them."""
MAX_STEPS_PER_MARK = 16


def limiter(state: object) -> Callable[[], None] | None:
    """Returns a function that keeps the Python loop from getting many steps ahead of the GPU.

    Call that function at the end of each step. The result is `None` if the process uses neither
    CUDA nor JAX, so call `limiter` only after the first step, when the script has chosen its
    device.
    """
    marks = [mark for mark in (_jax_mark(state), _cuda_mark()) if mark]
    return Limiter(marks).end_step if marks else None


class Limiter:
    """Keeps the host within a few steps of its device, by waiting for work queued earlier.

    A mark is a point in the device's queue that the host can wait for, such as a CUDA event.
    """

    def __init__(self, marks: list[Mark], clock: Callable[[], float] = time.monotonic) -> None:
        self._marks, self._clock = marks, clock
        self._waits: list[Wait | None] = []
        self._steps_per_mark = self._steps_left = 1
        self._marked_at = clock()

    def end_step(self) -> None:
        """Blocks, every few steps, until the GPU has finished the work of earlier steps.

        It waits only for what was already queued at its previous wait, so the GPU never runs dry.
        It adapts the number of steps between two waits, to wait about every `MARK_SECONDS` or
        sooner.
        """
        self._steps_left -= 1
        if self._steps_left:
            return
        earlier = self._waits
        for wait in filter(None, earlier):
            wait()
        # After the wait, so that whatever is still pending belongs to the latest steps.
        self._waits = [mark() for mark in self._marks]
        now = self._clock()
        seconds, self._marked_at = now - self._marked_at, now
        if seconds > MARK_SECONDS:
            self._steps_per_mark = max(int(self._steps_per_mark * MARK_SECONDS / seconds), 1)
        elif earlier and seconds < MARK_SECONDS / 4:
            self._steps_per_mark = min(2 * self._steps_per_mark, MAX_STEPS_PER_MARK)
        self._steps_left = self._steps_per_mark


def _cuda_mark() -> Mark | None:
    """Returns a function that records a CUDA event, or `None` if the process uses no GPU.

    That function returns another, which waits until the GPU has reached the event.
    """
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return None
    # Not the current device: without `set_device`, an event would create a context on GPU 0.
    device = max(range(cuda.device_count()), key=cuda.memory_reserved)
    if not cuda.memory_reserved(device):
        return None

    def mark() -> Wait | None:
        with cuda.device(device):
            if cuda.is_current_stream_capturing():
                return None
            event = cuda.Event(blocking=True)  # or the wait would keep a core busy
            event.record()
        return functools.partial(_wait_for_event, cuda, device, event)

    return mark


def _wait_for_event(cuda: Any, device: int, event: Any) -> None:
    with cuda.device(device):
        if not cuda.is_current_stream_capturing():
            event.synchronize()


def _jax_mark(state: object) -> Mark | None:
    """Returns a function that notes the JAX work queued so far, or `None` if JAX is not in use.

    That function picks an array that is still being computed, and returns a function that waits for
    it.
    """
    if not getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return None
    jax = sys.modules["jax"]
    first_element = jax.jit(lambda array: array[(0,) * array.ndim])
    # Under the script's mesh, JAX refuses to compute on one device alone.
    without_mesh = getattr(jax, "set_mesh", lambda _: contextlib.nullcontext())
    # An earlier step's array may still show as pending for a moment after its step has ended.
    seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def mark() -> Wait | None:
        tree = jax_tree(state)
        arrays = jax.live_arrays() if tree is None else jax.tree.leaves(tree)
        fresh = (each for each in arrays if isinstance(each, jax.Array) and id(each) not in seen)
        pending = list(filter(_is_pending, fresh))
        seen.update({id(each): each for each in pending})
        if not pending:
            return None
        smallest = min(pending, key=lambda array: array.size)
        try:
            # The next step may donate the array itself, so the mark is a value derived from it.
            shard = smallest.addressable_data(0)
            seen[id(shard)] = shard
            with without_mesh(None):
                wait: Wait = first_element(shard).block_until_ready
        except (ValueError, TypeError, IndexError, RuntimeError):  # as for some kinds of memory
            smallest.block_until_ready()
            return None
        return wait

    return mark


def _is_pending(array: Any) -> bool:
    """Returns whether the device has yet to compute this JAX array."""
    can_tell = hasattr(array, "is_ready")  # an array of random keys cannot
    return bool(can_tell and array.size and not array.is_deleted() and not array.is_ready())
