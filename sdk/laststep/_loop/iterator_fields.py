"""Reads and writes the counts inside `enumerate` and `islice` objects.

Python has no call that moves them while they wait for an item. Check `are_known` first.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from typing import Any

WORD = ctypes.sizeof(ctypes.c_ssize_t)
# Counted in words behind the object's header, as in CPython's enumobject and isliceobject.
ENUMERATE_INDEX, ISLICE_STOP, ISLICE_STEP, ISLICE_COUNT = 0, 2, 3, 4


def field(value: Any, index: int) -> ctypes.c_ssize_t:
    """Return a view of one field of `value`."""
    return ctypes.c_ssize_t.from_address(id(value) + object.__basicsize__ + index * WORD)


@functools.cache
def are_known() -> bool:
    """Return whether a trial finds the fields where they are expected."""
    numbered, sliced = enumerate("", 12345), itertools.islice("abcdef", 2, 6789, 3)
    next(sliced)
    found = [field(sliced, each).value for each in (ISLICE_STOP, ISLICE_STEP, ISLICE_COUNT)]
    return field(numbered, ENUMERATE_INDEX).value == 12345 and found == [6789, 3, 3]
