"""Reads and writes the counts inside `enumerate` and `islice` objects, with ctypes.

A resume has to advance such an object to the saved step while it waits for its first item, and
Python has no call for that. The layout is CPython's, so check `are_known` first.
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
    """Returns a writable ctypes view of one integer field inside an `enumerate` or an `islice`.

    `index` says which field, and is one of this module's constants, such as `ENUMERATE_INDEX`.
    """
    return ctypes.c_ssize_t.from_address(id(value) + object.__basicsize__ + index * WORD)


@functools.cache
def are_known() -> bool:
    """Returns whether `enumerate` and `islice` have the expected C layout in this interpreter."""
    numbered, sliced = enumerate("", 12345), itertools.islice("abcdef", 2, 6789, 3)
    next(sliced)
    found = [field(sliced, each).value for each in (ISLICE_STOP, ISLICE_STEP, ISLICE_COUNT)]
    return field(numbered, ENUMERATE_INDEX).value == 12345 and found == [6789, 3, 3]
