"""Searches the objects that the garbage collector tracks, without harm to other threads.

The lists from `gc.get_objects()` and `gc.get_referrers()` include tuples that other threads are
still filling. If such a thread runs while the list exists, its `tuple(generator)` raises
`SystemError`, since CPython resizes a tuple only if nothing else refers to it. Reading such a tuple
can crash the process. Every search therefore goes through this module, which returns no plain
tuple. It does return instances of subclasses, such as named tuples, which are never resized.
"""

from __future__ import annotations

import gc
import operator
from collections.abc import Callable, Iterable
from itertools import chain, compress, repeat, starmap
from typing import Any


def instances(kinds: Iterable[type], generation: int | None = None) -> list[Any]:
    """Returns the instances of the classes `kinds`, in one generation or in all of them.

    Plain tuples are left out, and so are the objects that `gc.freeze()` has hidden.
    """
    return _search(kinds, gc.get_objects, () if generation is None else (generation,))


def referrers(kinds: Iterable[type], *targets: object) -> list[Any]:
    """Returns the instances of `kinds`, except plain tuples, that refer to any of `targets`."""
    return _search(kinds, gc.get_referrers, targets)


def _search(
    kinds: Iterable[type], list_objects: Callable[..., list[Any]], arguments: tuple[Any, ...]
) -> list[Any]:
    """Returns the instances of `kinds` in `list_objects(*arguments)`, except plain tuples.

    Threads switch only where Python code runs. So the objects are listed, filtered and released
    within one call of `list`, by iterators and functions that are all written in C.
    """
    bases = tuple(map(_without_metaclass, kinds))
    # All iterators are made while this is empty. Before Python 3.12, making one can start a
    # collection, which runs finalizers.
    objects: list[Any] = []
    # By type, since isinstance() would run the __class__ property of every proxy object.
    is_wanted: Iterable[bool] = map(issubclass, map(type, objects), repeat(bases))
    if issubclass(tuple, bases):
        is_no_tuple = map(operator.is_not, map(type, objects), repeat(tuple))
        is_wanted = map(operator.and_, is_wanted, is_no_tuple)
    fill: Iterable[Any] = filter(None, map(objects.extend, starmap(list_objects, [arguments])))
    release: Iterable[Any] = filter(None, map(list.clear, [objects]))
    found = list(chain(fill, compress(objects, is_wanted), release))
    # A search for lists finds `found` too, and that cycle would keep all of its items alive.
    result = found.copy()
    found.clear()
    return result


def _without_metaclass(kind: type) -> Any:
    """Returns what to pass to `issubclass` for `kind`, so that no code of a metaclass runs."""
    if type(kind) is type:
        return kind
    check = vars(type)["__subclasscheck__"].__get__(kind)
    return type("Base", (), {"__subclasscheck__": check})()
