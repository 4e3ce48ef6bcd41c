"""Finds the built-in iterators around a Loader's iterator, and reads and writes their counts.

Python has no call that moves an `enumerate`, an `islice` or a `zip` while it waits for an item.
Their fields are therefore written with ctypes, after a trial has confirmed where those fields are.
If the trial fails, nothing is written and the resume reports a difference.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import operator
from collections.abc import Iterable
from types import FrameType, GeneratorType
from typing import Any

from laststep._loop import iterator_fields as fields
from laststep.torch._introspection import script

RANGE_ITERATOR = type(iter(range(0)))
WRAPPER_TYPES = frozenset({enumerate, itertools.islice, itertools.cycle, zip, map, filter})
CHAIN_TYPES = WRAPPER_TYPES | {GeneratorType}


def wrapper_chain(
    iterator: Any, between: list[FrameType], objects: Iterable[Any]
) -> tuple[list[Any], int, int]:
    """Finds the iterators and generators that wrap `iterator`, as in `enumerate(islice(iterator))`.

    It searches `objects`, and the stack frames `between` the iterator and the script's loop. It
    returns three values: the chain from `iterator` outwards, the length of that chain before the
    first wrapper that is written in Python, and the index of the outermost generator (or 0).
    """
    candidates = [each for each in objects if type(each) in CHAIN_TYPES]
    wrappers = [each for each in candidates if type(each) in WRAPPER_TYPES]
    running = [each for each in candidates if type(each) is GeneratorType and each.gi_running]
    chain: list[Any] = []

    def follow(inner: Any) -> None:
        while not any(inner is each for each in chain):
            chain.append(inner)
            inner = next((w for w in wrappers if any(one is inner for one in inputs_of(w))), inner)

    follow(iterator or object())  # a thread may have used it up
    direct, outermost = len(chain), 0
    for frame in between:
        if generator := next((each for each in running if each.gi_frame is frame), None):
            outermost = len(chain)
            follow(generator)
        elif frame.f_code.co_name == "__next__" and frame.f_code.co_argcount:
            follow(script.variables(frame).get(frame.f_code.co_varnames[0]))
    return chain, direct, outermost


def inputs_of(wrapper: Any) -> list[Any]:
    """Returns the objects that a built-in iterator such as `zip` or `enumerate` refers to."""
    held = [each for each in gc.get_referents(wrapper) if not isinstance(each, type)]
    return list(held[0]) if type(wrapper) in (zip, map) else held


def read_counter(counter: Any) -> tuple[str, int, int | None] | None:
    """Returns the type name, count and limit of a running `enumerate`, `islice` or `range`.

    The count of a `range` iterator is negative: -3 means that three items are left. The result is
    `None` for any other object, and if this Python's iterators cannot be read.
    """
    if type(counter) is RANGE_ITERATOR:
        pickled: Any = counter.__reduce__()
        return "range", -operator.length_hint(counter), pickled[1][0].stop
    if type(counter) not in (enumerate, itertools.islice) or not fields.are_known():
        return None
    if type(counter) is enumerate:
        return "enumerate", fields.field(counter, fields.ENUMERATE_INDEX).value, None
    stop = fields.field(counter, fields.ISLICE_STOP).value
    return "islice", fields.field(counter, fields.ISLICE_COUNT).value, None if stop < 0 else stop


def write_counter(wrapper: Any, counter: Any, slot: int | None, value: int) -> None:
    """Sets the count of `counter`, a running `enumerate`, `islice` or `range`, to `value`.

    `value` is a count as `read_counter` returns it. For a `range` inside the `zip` `wrapper`, that
    `zip` may already have put a number into the tuple that it is building. `slot` is then the
    number's index in the tuple, so that it is corrected too.
    """
    if type(counter) is not RANGE_ITERATOR:
        index = fields.ENUMERATE_INDEX if type(counter) is enumerate else fields.ISLICE_COUNT
        fields.field(counter, index).value = value
        return
    skipped = value + operator.length_hint(counter) + (slot is not None)
    number = next(itertools.islice(counter, skipped - 1, None), None) if skipped > 0 else None
    if slot is not None and number is not None:
        # zip has put the range's first number into the tuple that it is about to return.
        result = gc.get_referents(wrapper)[-1]
        item = ctypes.c_void_p.from_address(id(result) + tuple.__basicsize__ + slot * fields.WORD)
        if type(result[slot]) is int and item.value == id(result[slot]):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(number))
            item.value = id(number)
