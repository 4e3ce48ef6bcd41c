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
        """Returns whether the loop's body has run the last step yielded, if a wrapper ends it.

        That is so when the input that runs out is read before `job.steps()`. The result is `None`
        if the order of the inputs does not tell.
        """
        ends_before = bool(self.before or self.sliced)
        return None if ends_before == bool(self.after) else ends_before


def find(frame: FrameType) -> Wrappers:
    """Finds each `zip`, `enumerate` and `islice` that reads from a generator on `frame`'s stack.

    Do not keep the result: a loader's iterator has to end when the script drops it.
    """
    running = {id(each) for each in frames.stack(frame)}
    before: tuple[Any, ...] = ()
    after: tuple[Any, ...] = ()
    enumerators: tuple[Any, ...] = ()
    sliced = shared = False
    # Nothing leads from an iterator to its wrapper, so this looks at every object, once a job.
    for wrapper in [each for each in gc.get_objects() if type(each) in _WRAPPERS]:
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
    """Returns whether anything but its `zip` refers to the input at `index`."""
    # The tuple has one reference and the call another. The list in `find` holds each wrapper too.
    return sys.getrefcount(inputs[index]) > 2 + (type(inputs[index]) in _WRAPPERS)


def _wraps_generator(item: Any, running: set[int], depth: int = _MAX_DEPTH) -> bool:
    """Returns whether `item` is, or takes its items from, a generator whose frame is `running`."""
    kind = type(item)
    if kind is GeneratorType:
        return id(item.gi_frame) in running
    if not depth or kind in _IN_MEMORY or not (kind in (tuple, dict) or hasattr(kind, "__next__")):
        return False
    inner = (each for each in gc.get_referents(item) if not isinstance(each, type))
    return any(_wraps_generator(each, running, depth - 1) for each in inner)
