"""Finds live objects by their class, by searching all objects that the garbage collector knows.

A script does not pass on the objects that it has forgotten, and nothing leads from a module to its
DDP wrapper. A search of the heap is the only way to find those. It is slow in a large process, so
it belongs at `join` or in the first step.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any


def instances(kinds: tuple[type, ...], since: Iterable[Any] = ()) -> list[Any]:
    """Returns the live instances of the classes `kinds`, by searching the whole heap.

    Objects that `gc.freeze()` has hidden, as it does those of the fork server, are normally left
    out. They are searched too if one of the objects in `since` is itself hidden.
    """
    objects = gc.get_objects()
    wanted = {id(each) for each in since if gc.is_tracked(each)}
    if wanted and gc.get_freeze_count() and wanted.difference(map(id, objects)):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    # By type, since isinstance() would run the __class__ property of every proxy object.
    types = {kind for kind in set(map(type, objects)) if _derives(kind, kinds)}
    return [each for each in objects if type(each) in types]


def is_a(value: Any, *names: str) -> bool:
    """Returns whether the class of `value`, or one of its base classes, has a name in `names`.

    Unlike `isinstance`, this needs no import of the library that defines the class.
    """
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _derives(kind: type, kinds: tuple[type, ...]) -> bool:
    """Returns whether `kind` is a real subclass of any of `kinds`, running no metaclass code."""
    return any(type.__subclasscheck__(each, kind) for each in kinds)
