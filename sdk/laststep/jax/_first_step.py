"""Checks, when an attempt's first step ends, for training state that `state.value` lacks.

The mistake to catch is state that the script never handed over, so it can only be found by listing
JAX's live arrays and searching the heap for Optax states. That happens once per attempt.
"""

from __future__ import annotations

import collections
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from laststep import _heap
from laststep.errors import UsageError
from laststep.jax._tree import digests
from laststep.jax._tree import leaves as _leaves
from laststep.jax._tree.first_tree import Identities, is_deleted
from laststep.jax._tree.leaves import is_optimizer_state

_ASSIGN = "assign what each step returns to state.value"


class FirstStep:
    """Detects training state that an attempt's first step has left outside `state.value`.

    It records the pytree and JAX's live arrays before that step, and compares them afterwards.
    """

    def __init__(self, tree: Any) -> None:
        self._optimizers = {_signature(state) for state in _optimizer_states()}
        self.begin_from(tree)

    def begin_from(self, tree: Any) -> None:
        """Records the arrays of `tree`, and all other live JAX arrays, before the first step.

        It is called at `join`, and again if a checkpoint then replaces the pytree.
        """
        self._before = Identities(_leaves.named(tree))
        self._old = weakref.WeakValueDictionary({id(each): each for each in _live_arrays()})
        self.assigned = False

    def donated(self) -> set[str]:
        """Returns the names of the leaves whose arrays the step has donated."""
        return {name for name in self._before.names() if is_deleted(self._before.get(name))}

    def new_arrays(self, tree: Any) -> list[Any]:
        """Returns the arrays that were made since `join` and are not part of `tree`."""
        own = [_leaves.data_of(leaf) for leaf in _on_devices(_leaves.named(tree)).values()]
        own += [shard.data for array in own for shard in array.addressable_shards]
        known = {id(array) for array in own} | set(self._old)
        return [array for array in _live_arrays() if id(array) not in known]

    def check(self, tree: Any) -> None:
        """Raises `UsageError` if the step's results, or an optimizer's state, are not in `tree`."""
        leaves = _leaves.named(tree)
        if deleted := [name for name, leaf in leaves.items() if is_deleted(leaf)]:
            raise UsageError(
                f"the step has donated {_listed(deleted)}, but state.value still holds the old "
                f"arrays: {_ASSIGN}"
            )
        new = self.new_arrays(tree)
        if not self.assigned and self._is_stale(leaves, new):
            raise UsageError(
                f"the step has computed new arrays for the tree, but state.value still holds the "
                f"old ones, so every checkpoint would too: {_ASSIGN}"
            )
        self._check_optimizers(tree, {id(array) for array in new})

    def _is_stale(self, leaves: Mapping[str, Any], new: list[Any]) -> bool:
        """Returns whether the script has failed to assign the step's results to the pytree.

        That is so if `leaves` are unchanged, although the `new` arrays that the step made have the
        shapes of most of them. Unchanged leaves alone prove nothing: the first steps may only fill
        a replay buffer.
        """
        arrays = _on_devices(leaves)
        if any(leaf is not self._before.get(name) for name, leaf in arrays.items()):
            return False  # the script has changed the tree's containers in place
        old = [_leaves.data_of(leaf) for leaf in arrays.values() if leaf.ndim]
        kinds = collections.Counter((array.shape, array.dtype) for array in old)
        alike = [array for array in new if (array.shape, array.dtype) in kinds]
        matched = kinds & collections.Counter((array.shape, array.dtype) for array in alike)
        if 2 * matched.total() <= len(old):
            return False
        known = [digests.of(array) for array in old]
        # Neither a copy of the tree nor a buffer of zeros is the result of a step.
        return any(digests.of(array) not in known and _has_values(array) for array in alike)

    def _check_optimizers(self, tree: Any, new: set[int]) -> None:
        """Raises `UsageError` if the step has updated an Optax state that is outside the tree.

        `new` holds the ids of the arrays that the step has made and that are not in the tree.
        """
        inside = [node for node in _nodes(tree) if is_optimizer_state(node)]
        leaves = _leaves.named(tree)
        arrays = _on_devices(leaves)
        on_host = [leaf for name, leaf in leaves.items() if name not in arrays]
        unchanged = {id(leaf) for name, leaf in arrays.items() if leaf is self._before.get(name)}
        held = {id(leaf) for leaf in arrays.values()}
        for state in _optimizer_states():
            ids = {id(leaf) for leaf in jax.tree.leaves(state)}
            if not ids & new or ids & held:
                continue
            counterparts = [node for node in inside if _signature(node) == _signature(state)]
            if counterparts:
                stale = all(id(leaf) in unchanged for leaf in jax.tree.leaves(counterparts))
                # With nothing else changed, or after an overflow, the step was skipped.
                is_missing = stale and unchanged != held and _is_finite(state)
            elif _may_hold(on_host, state):
                is_missing = False
            else:
                # One that is new beside the tree's own optimizer is that of an inner loop.
                is_missing = _signature(state) in self._optimizers or not inside
            if is_missing:
                raise UsageError(
                    f"the step has updated an Optax {type(state).__name__} that state.value does "
                    f"not hold, so a resume would start that optimizer again: put the optimizer's "
                    f"state in the tree, and {_ASSIGN}. If each step starts it anew, delete it "
                    f"before the step ends"
                )


def _may_hold(on_host: list[Any], state: Any) -> bool:
    """Returns whether the pytree may hold a host copy of the Optax state `state`.

    `on_host` lists the pytree's leaves that are not JAX arrays. They may hold a copy if they have
    all of the state's shapes, or if one of them is `bytes`, as a serialized state is.
    """
    shapes = {leaf.shape for leaf in on_host if hasattr(leaf, "shape")}
    is_copied = all(leaf.shape in shapes for leaf in jax.tree.leaves(state))
    return is_copied or any(isinstance(leaf, bytes) for leaf in on_host)


def _live_arrays() -> list[Any]:
    return list(jax.live_arrays())  # type: ignore[no-untyped-call]


def _listed(names: list[str]) -> str:
    """Returns up to `MAX_LISTED` of `names`, separated by commas, for an error message."""
    return ", ".join(names[: _leaves.MAX_LISTED])


def _on_devices(leaves: Mapping[str, Any]) -> dict[str, Any]:
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, jax.Array)}


def _host_shards(array: Any) -> Iterator[Any]:
    # Shard by shard, since an operation on a whole array would need the other processes too.
    return (jax.device_get(shard.data) for shard in _leaves.data_of(array).addressable_shards)


def _has_values(array: Any) -> bool:
    """Returns whether any element of this process's shards is not zero."""
    return any(shard.any() for shard in _host_shards(array))


def _is_finite(state: Any) -> bool:
    floats = (leaf for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.floating))
    return all((abs(shard) < jnp.inf).all() for leaf in floats for shard in _host_shards(leaf))


def _optimizer_states() -> list[Any]:
    """Returns every Optax state in the process that holds live arrays, not tracers or shapes."""
    if "optax" not in sys.modules:
        return []
    states = [thing for thing in _heap.instances([tuple]) if is_optimizer_state(thing)]
    return [
        state
        for state in states
        if (leaves := jax.tree.leaves(state)) and all(map(_is_live_array, leaves))
    ]


def _is_live_array(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_array and not leaf.is_deleted()


def _signature(state: Any) -> tuple[Any, ...]:
    """Returns an Optax state's class and array shapes, which stay the same from step to step."""
    return type(state), *(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(state))


def _nodes(tree: Any) -> list[Any]:
    """Returns all nodes of a pytree, both containers and leaves."""
    nodes: list[Any] = []
    jax.tree.leaves(tree, is_leaf=lambda node: bool(nodes.append(node)))  # type: ignore[func-returns-value]
    return nodes
