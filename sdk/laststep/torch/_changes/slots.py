"""Restores or deletes one attribute of an item, and recognizes those that must not be restored."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from typing import Any

from torch import nn

from laststep.torch._changes.digests import (
    generator_state,
    set_generator_state,
)
from laststep.torch._changes.object_graph import ObjectGraph, assign, join, tensors_in
from laststep.torch._checkpoint.restorer import Restorer
from laststep.torch._checkpoint.tensors import references
from laststep.torch._checkpoint.values import decode

_FLAG_NAMES = re.compile(
    "init|ready|buil[dt]|set_?up|prepared|created|loaded|compiled|cache|first|has_"
)
"""Matches the names of flags that say that something has been built."""
_CACHE_KEY_NAMES = re.compile("len|size|shape|key|device|dtype")
"""Matches the names of attributes that say for which input something has been cached."""


def restore_slot(entry: dict[str, Any], graph: ObjectGraph, tensors: Restorer) -> None:
    """Restores one attribute or element from its entry in a checkpoint, in place if possible."""
    owner, key = graph.owners[entry["owner"]], entry["key"]
    slot = graph.slots.get(path := join(entry["owner"], key)) or graph.weights.get(path)
    old = slot.value if slot else None
    if entry.get("parameters") and next(tensors_in(old), None) is None:
        return  # copies would be plain tensors, which no optimizer trains
    if entry.get("generator"):
        if generator_state(old) is not None:
            state = decode(entry["value"], None, tensors)
            tensors.read()
            set_generator_state(old, state)
        return
    value = decode(entry["value"], old, tensors, in_place=True)
    if entry.get("member"):  # only the present value leads to the enum's class
        value = getattr(type(old), "__members__", {}).get(value, old)
    if (slot and value is old) or isinstance(old, nn.Parameter) or isinstance(owner, tuple):
        return
    if "persistent" in entry:
        vars(owner).pop(key, None)
        owner.register_buffer(key, value, persistent=entry["persistent"])
    elif not isinstance(owner, list) or key < len(owner):
        assign(owner, key, value)


def delete_slot(owner: Any, key: Any) -> None:
    """Deletes the attribute or dict key `key` of `owner`, and leaves a list or tuple alone.

    A resume uses it to repeat a deletion that the script made before the checkpoint.
    """
    if isinstance(owner, dict):
        del owner[key]
    elif not isinstance(owner, list | tuple):
        delattr(owner, key)


def is_deleted(path: str, graph: ObjectGraph) -> bool:
    """Returns whether the attribute at `path` is gone while the object that had it still exists."""
    places = graph.slots, graph.weights, graph.owners
    return all(path not in each for each in places) and path.rpartition(".")[0] in graph.owners


def is_missing(path: str, values: Container[str], graph: ObjectGraph) -> bool:
    """Returns whether the attribute at `path` was not saved, and is absent or `None` now.

    `values` has the paths of the saved attributes, and `graph` lists the attributes as they are
    now.
    """
    return path not in values and (path not in graph.slots or graph.slots[path].value is None)


def is_lazy_init_marker(entry: dict[str, Any], built: str | None, missing: Iterable[str]) -> bool:
    """Returns whether restoring an attribute would stop the script from rebuilding a lost object.

    Examples are a flag `initialized`, and the length for which a mask was cached. `entry` is the
    saved attribute, `built` is its initial value as text, and `missing` has the paths of the
    objects that could not be saved. It guesses from names, and a wrong guess is reported after the
    first step.
    """
    key, value = str(entry["key"]), entry["value"]
    nearby = [each for each in missing if each.startswith(join(entry["owner"], ""))]
    if not nearby or key == "training" or any(references(value)):
        return False
    if type(value) is bool:
        is_named_in = any(key in each.rpartition(".")[2] for each in nearby)
        return (
            is_named_in or bool(_FLAG_NAMES.search(key)) or (built is None and key.startswith("_"))
        )
    return "cache" in key or (built in (None, "None") and bool(_CACHE_KEY_NAMES.search(key)))
