"""Finds NaN and infinity in the leaves that hold a model's weights or an optimizer's state.

A pytree does not say which leaves those are, so they are guessed from their names and from Optax's
types. Gradients, losses, masks and the like are not checked. A NaN or an infinity that a leaf held
before training began is allowed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from laststep.checkpoint import Checkpoint
from laststep.jax._tree import digests, leaves
from laststep.jax._tree.first_tree import is_deleted
from laststep.jax._tree.leaves import is_optimizer_state

_KINDS = ("nan", "inf", "-inf")
_WEIGHTS = re.compile(r"param|weight|model|^opt")
_OTHERS = re.compile(
    r"(?<![a-z])(grad|gradient|loss|losse|metric|history|best|mask|cache|buffer|replay|stat|a?min"
    r"|a?max|scale|scaler)s?(?![a-z])"
)
_ELEMENTS_AT_ONCE = 1 << 22

Pending = dict[str, list[Any]]
"""For each leaf, each shard's NaN, +inf and -inf flags, which a device may still be computing."""


class FiniteCheck:
    """Marks a checkpoint as not finite if training has put NaN or infinity into the weights."""

    def __init__(self) -> None:
        self.allowed: dict[str, list[str]] = {}
        """For each leaf, which of `nan`, `inf` and `-inf` it held before training began."""
        self._knows_start = False

    def note_start(self, tree: Any) -> None:
        """Records which weights of `tree` hold NaN or infinity before training, to allow those."""
        self._knows_start = True
        self.allow({name: _kinds(flags) for name, flags in start(tree).items()})

    def allow(self, more: Mapping[str, Iterable[str]]) -> None:
        """Allows certain leaves to hold NaN or infinity without that marking a checkpoint.

        `more` maps a leaf's name to the values to allow, out of `nan`, `inf` and `-inf`.
        """
        for name, kinds in more.items():
            if merged := sorted({*kinds, *self.allowed.get(name, ())}):
                self.allowed[name] = merged

    def mark(self, checkpoint: Checkpoint, pending: Pending) -> None:
        """Marks the checkpoint as not finite if a leaf has a NaN or infinity that is not allowed.

        `pending` is the result of `start`. This waits for the devices to finish computing it.
        """
        for name, flags in pending.items():
            # If the start was not checked, any infinity may be intended.
            allowed = self.allowed.get(name, ()) if self._knows_start else _KINDS[1:]
            if _kinds(flags).difference(allowed):
                checkpoint.mark_not_finite(name)
                return


def start(tree: Any) -> Pending:
    """Starts looking for NaN and infinity in this process's shards of the weights.

    It does not wait for the devices, and the next step may donate the arrays. `FiniteCheck.mark`
    takes the result.
    """
    return {name: _flags_of(leaf) for name, leaf in weights_in(tree).items()}


def weights_in(tree: Any) -> dict[str, Any]:
    """Returns the leaves that hold weights or an optimizer's state, by name."""
    floats = {
        name: leaf
        for name, leaf in leaves.named(tree).items()
        if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
        if not (is_deleted(leaf) or _OTHERS.search(name.lower()))
    }
    # A lone number beside arrays is a counter, a bound or a best value.
    floats = {name: leaf for name, leaf in floats.items() if leaf.ndim} or floats
    states = filter(is_optimizer_state, jax.tree.leaves(tree, is_leaf=is_optimizer_state))
    trained = {np.shape(leaf) for leaf in jax.tree.leaves(list(states))}
    known = {n: f for n, f in floats.items() if f.shape in trained or _WEIGHTS.search(n.lower())}
    return known or floats


def _kinds(flags: list[Any]) -> set[str]:
    """Returns which of `nan`, `inf` and `-inf` any of a leaf's shards holds."""
    rows = jax.device_get(flags)
    return {kind for row in rows for kind, found in zip(_KINDS, row, strict=True) if found}


def _flags_of(leaf: Any) -> list[Any]:
    if not isinstance(leaf, jax.Array):
        return [_on_host(leaf)]
    shards = {str(shard.index): shard for shard in leaf.addressable_shards}.values()
    return [digests.of_shard(each.data, each.device, _on_host, _on_device) for each in shards]


def _on_host(data: Any) -> Any:
    flags = np.zeros(len(_KINDS), bool)
    flat = np.ravel(data, order="K")
    for first in range(0, flat.size, _ELEMENTS_AT_ONCE):
        part = flat[first : first + _ELEMENTS_AT_ONCE]
        if not np.isfinite(part).all():
            flags |= _flags(np, part)
    return flags


@jax.jit
def _on_device(data: Any) -> Any:
    return _flags(jnp, data)


def _flags(numpy: Any, data: Any) -> Any:
    """Returns whether `data` has a NaN, a +inf and a -inf, computed with NumPy or `jax.numpy`."""
    infinite = numpy.isinf(data)
    tests = (numpy.isnan(data), infinite & (data.real >= 0), infinite & (data.real < 0))
    return numpy.stack([each.any() for each in tests])
