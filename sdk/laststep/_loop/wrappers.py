"""Finds the `zip`, `enumerate` and `islice` objects that a script has put around `job.steps()`.

Their order decides whether a step that was handed out has reached the loop's body when one of them
runs out, and whether data is fetched before the previous step is counted.
"""

from __future__ import annotations

import gc
import itertools
import sys
from dataclasses import dataclass
from types import FrameType, GeneratorType
from typing import Any

from laststep import _heap
from laststep._loop import frames

_MAX_DEPTH = 8
_WRAPPERS = (zip, enumerate, itertools.islice)
_IN_MEMORY: set[type] = {type(iter([])), type(iter(())), type(iter(range(0))), type(iter(""))}
_IN_MEMORY |= {itertools.count, itertools.repeat}


@dataclass(frozen=True)
class Wrappers:
    """The `zip`, `enumerate` and `islice` objects that a script has put around `job.steps()`."""

    before: tuple[Any, ...] = ()
    """The iterators that `zip` asks for an item before it asks for the step."""
    after: tuple[Any, ...] = ()
    """The iterators that `zip` asks for an item after it has asked for the step."""
    enumerators: tuple[Any, ...] = ()
    """The `enumerate` objects that count the steps."""
    sliced: bool = False
    """Whether the script has put an `islice` around `job.steps()`."""
    shared: bool = False
    """Whether the script also holds the iterator of `job.steps()` outside the `zip`."""

    @property
    def last_step_was_used(self) -> bool | None:
        """Whether the last step from `job.steps()` gets trained if the `zip`'s data runs out.

        In `zip(data, job.steps())` it does. In `zip(job.steps(), data)` it does not, since `zip`
        takes a step and then finds no data for it. It is `None` with data on both sides, or on
        neither.
        """
        ends_before = bool(self.before or self.sliced)
        return None if ends_before == bool(self.after) else ends_before


def find(frame: FrameType) -> Wrappers:
    """Returns the `zip`, `enumerate` and `islice` objects around the generator that is running.

    `frame` belongs to that generator, usually the one of `job.steps()`, or to code that it calls.
    Do not keep the result: it would keep a loader's iterator alive after the script has dropped it.
    """
    running = {id(each) for each in frames.stack(frame)}
    before: tuple[Any, ...] = ()
    after: tuple[Any, ...] = ()
    enumerators: tuple[Any, ...] = ()
    sliced = shared = False
    # Nothing leads from an iterator to its wrapper, so this looks at every object, once a job.
    for wrapper in [each for each in _heap.instances(_WRAPPERS) if type(each) in _WRAPPERS]:
        if type(wrapper) is enumerate:
            enumerators += (wrapper,) * _wraps_generator(wrapper, running)
            continue
        if type(wrapper) is itertools.islice:
            sliced = sliced or _wraps_generator(wrapper, running)
            continue
        inputs = wrapper.__reduce__()[1]
        for index in range(len(inputs)):
            if _wraps_generator(inputs[index], running):
                before, after = before + inputs[:index], after + inputs[index + 1 :]
                shared = shared or _is_shared(inputs, index)
                break
    return Wrappers(before, after, enumerators, sliced, shared)


def _is_shared(inputs: tuple[Any, ...], index: int) -> bool:
    """Returns whether the script holds its own reference to one of a `zip`'s input iterators.

    `inputs` is the tuple of the `zip`'s iterators, and `index` picks the one to check.
    """
    # The tuple has one reference and the call another. The list in `find` holds each wrapper too.
    return sys.getrefcount(inputs[index]) > 2 + (type(inputs[index]) in _WRAPPERS)


def _wraps_generator(item: Any, running: set[int], depth: int = _MAX_DEPTH) -> bool:
    """Returns whether the iterator `item` is, or reads from, a generator that is executing now.

    `running` holds the `id` of each frame on the call stack. The search goes through at most
    `depth` levels of wrappers.
    """
    kind = type(item)
    if kind is GeneratorType:
        return id(item.gi_frame) in running
    if not depth or kind in _IN_MEMORY or not (kind in (tuple, dict) or hasattr(kind, "__next__")):
        return False
    inner = (each for each in gc.get_referents(item) if not isinstance(each, type))
    return any(_wraps_generator(each, running, depth - 1) for each in inner)
