"""Finds the live objects of a class, for what no reference leads to from a State's items."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any


def instances(kinds: tuple[type, ...], since: Iterable[Any] = ()) -> list[Any]:
    """Return the live instances of `kinds`, including all that are younger than any of `since`.

    `gc.freeze()` hides the objects that exist when it is called. Those of the launcher's fork
    server are of no interest, and stay frozen unless one of `since` is frozen too.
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
    """Return whether a class of `value` has one of these names, which needs no import."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _derives(kind: type, kinds: tuple[type, ...]) -> bool:
    return any(type.__subclasscheck__(each, kind) for each in kinds)
