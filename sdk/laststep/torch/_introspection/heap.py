"""Finds live objects by their class, by searching all objects that the garbage collector knows.

A script does not pass on the objects that it has forgotten, and nothing leads from a module to its
DDP wrapper. A search of the heap is the only way to find those. It is slow in a large process, so
it belongs at `join` or in the first step.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any

from laststep import _heap


def instances(kinds: tuple[type, ...], since: Iterable[Any] = ()) -> list[Any]:
    """Returns the live instances of the classes `kinds`, by searching the whole heap.

    Objects that `gc.freeze()` has hidden, as it does those of the fork server, are normally left
    out. They are searched too if one of the objects in `since` is itself hidden.
    """
    if not _any_frozen(since):
        return _heap.instances(kinds)
    gc.unfreeze()
    found = _heap.instances(kinds)
    gc.freeze()
    return found


def is_a(value: Any, *names: str) -> bool:
    """Returns whether the class of `value`, or one of its base classes, has a name in `names`.

    Unlike `isinstance`, this needs no import of the library that defines the class.
    """
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _any_frozen(objects: Iterable[Any]) -> bool:
    """Returns whether `gc.freeze()` has hidden any of `objects`."""
    # No search returns a plain tuple, so its items, which are at least as old, are checked instead.
    items = (one for each in objects for one in (each if type(each) is tuple else [each]))
    wanted = {id(each) for each in items if gc.is_tracked(each) and type(each) is not tuple}
    if not (wanted and gc.get_freeze_count()):
        return False
    return bool(wanted.difference(map(id, _heap.instances([object]))))
