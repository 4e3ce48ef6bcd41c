"""Chooses which leaves of a pytree are the weights, for `checkpoint.initWeightsOnly`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from laststep.errors import UsageError

_USUAL = ("params", "model")


def select(names: Collection[str], paths: Sequence[str] | None) -> list[str]:
    """Returns those of the leaves' `names` that lie in the subtrees with these `paths`.

    Without `paths`, the subtree is the outermost one that is called `params` or `model`, with any
    `batch_stats` beside it. Raises `UsageError` if that is ambiguous, or if a subtree is missing.
    """
    paths = _usual_paths(names) if paths is None else paths
    inside = {path: [name for name in names if _is_in(name, path)] for path in paths}
    if missing := [path for path, found in inside.items() if not found]:
        raise UsageError(f"the tree has no {missing[0]}: correct the State's weights=")
    return list(dict.fromkeys(name for found in inside.values() for name in found))


def _is_in(name: str, path: str) -> bool:
    return f"{name}/".startswith(f"{path}/")


def _usual_paths(names: Collection[str]) -> list[str]:
    split = [name.split("/") for name in names]
    found = {tuple(keys[: n + 1]) for keys in split for n, key in enumerate(keys) if key in _USUAL}
    depth = min(map(len, found), default=0)
    outermost = [keys for keys in found if len(keys) == depth]
    if len(outermost) != 1:
        raise UsageError(
            "checkpoint.initWeightsOnly needs to know which part of the tree is the model: name "
            'it as in laststep.jax.State(tree, weights=["network"])'
        )
    statistics = "/".join([*outermost[0][:-1], "batch_stats"])
    has_statistics = any(_is_in(name, statistics) for name in names)
    return ["/".join(outermost[0]), *([statistics] if has_statistics else [])]


def misfits(described: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """Returns a line for each described leaf that `saved` lacks, or has in another shape."""
    return [
        f"{name}: {saved[name].get('shape')} there, {entry.get('shape')} here"
        if name in saved
        else f"{name}: not there"
        for name, entry in described.items()
        if name not in saved or saved[name].get("shape") != entry.get("shape")
    ]
