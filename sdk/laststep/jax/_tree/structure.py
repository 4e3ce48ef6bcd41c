"""Records and rebuilds a pytree's containers, which the steps may change, as when a list grows."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from laststep.errors import UsageError

Outline = dict[str, Any] | None
"""A pytree node as JSON, with its `type`, `children` and `keys`, or `None` for a leaf."""

_LEAF = jax.tree.structure(0)
_BUILT_IN = {f"builtins:{kind.__name__}": kind for kind in (list, tuple, type(None))}


def outline(structure: Any) -> Outline:
    """Returns the types, keys and nesting of a `PyTreeDef`'s containers, as JSON can store them."""
    if (data := structure.node_data()) is None:
        return None
    node = {"type": _type_name(data[0]), "children": [outline(c) for c in structure.children()]}
    if data[0] is dict and all(type(key) in (str, int) for key in data[1]):
        node["keys"] = list(data[1])
    return node


def rebuild(node: Outline, present: Any) -> Any:
    """Rebuilds a pytree's structure (a `PyTreeDef`) from `node`, its JSON form from `outline`.

    A container of a custom class cannot be rebuilt from JSON. It is taken from the same place in
    `present`, the structure that the script has built, and `UsageError` is raised if it is not
    there.
    """
    if node is None:
        return _LEAF
    data, children = present.node_data(), present.children()
    if not (data and _type_name(data[0]) == node["type"]):
        data, children = None, []
    if "keys" in node:
        by_key = dict(zip(data[1], children, strict=True)) if data else {}
        data, children = (dict, node["keys"]), [by_key.get(key, _LEAF) for key in node["keys"]]
    elif kind := _BUILT_IN.get(node["type"]) or _named_tuple(node["type"]):
        data, children = (kind, None), children + [_LEAF] * len(node["children"])
    elif data is None or len(children) != len(node["children"]):
        raise UsageError(
            f"the steps add a {node['type'].partition(':')[2]} to the tree, or change its items, "
            f"and a resume cannot make one: build the tree with it from the start"
        )
    rebuilt = [rebuild(*pair) for pair in zip(node["children"], children, strict=False)]
    return present.from_node_data_and_children(jax.tree_util.default_registry, data, rebuilt)


def _type_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _named_tuple(name: str) -> type | None:
    """Returns the named tuple class called `name` from the imported modules, or `None`."""
    module, _, attribute = name.partition(":")
    kind = getattr(sys.modules.get(module), attribute, None)
    is_named = isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")
    return kind if is_named else None


def changed_static_fields(before: Any, after: Any) -> Iterator[str]:
    """Yields the class name of each pytree node whose static fields differ in two `PyTreeDef`s.

    A static field is part of the structure rather than a leaf, so it is not saved. Only numbers and
    strings are compared.
    """
    old, new = before.node_data(), after.node_data()
    if not (old and new and old[0] is new[0] and len(before.children()) == len(after.children())):
        return
    if not issubclass(old[0], Mapping) and _plain_values(old[1]) != _plain_values(new[1]):
        yield old[0].__name__
    for pair in zip(before.children(), after.children(), strict=True):
        yield from changed_static_fields(*pair)


def _plain_values(fields: Any) -> list[str]:
    return [repr(each) for each in jax.tree.leaves(fields) if isinstance(each, int | float | str)]
