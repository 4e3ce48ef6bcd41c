"""Decides how per-process leaves of a pytree are loaded when the number of ranks has changed.

A per-process leaf is one of which each rank saves its own copy, such as a NumPy array. Rank `r`
reads the folder of rank `r % old size`. That is right only for the leaves that were the same in all
ranks that saved.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import orbax.checkpoint as ocp  # type: ignore[import-untyped]

from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep.jax import _generators
from laststep.jax._rank_files import Entry, Reader
from laststep.jax._tree import digests, edits
from laststep.jax._tree import leaves as _leaves

RANK_0_TIMEOUT_MS = 120_000
_RAW_KEY = re.compile(r"key|rng", re.IGNORECASE)


@dataclass(frozen=True)
class Resize:
    """The per-rank values that a rank added by a resize must not simply copy from an old rank."""

    keys: set[str] = field(default_factory=set)
    """The leaves that are another rank's random keys, into which this rank folds its number."""
    constants: set[str] = field(default_factory=set)
    """The leaves that no step changes, such as a rank's number, which keep the script's value."""
    generators: set[str] = field(default_factory=set)
    """The names of the global random generators whose states differ from rank to rank."""


def world_size() -> int:
    """Returns the number of ranks, also if they have not been joined into a JAX cluster."""
    return max(jax.process_count(), int(os.environ.get("WORLD_SIZE", 1)))


def plan(
    checkpoint: Checkpoint, reader: Reader, leaves: Mapping[str, Any], resuming: bool
) -> Resize:
    """Finds the leaves and random generators that a rank added by a resize needs its own values of.

    Those are the ones that differ from rank to rank. The result is empty on any other rank. Raises
    `UsageError` if the number of ranks has changed and such a leaf is neither a random key nor a
    value that no step changes.
    """
    old, new = checkpoint.world_size, world_size()
    if old == new or (old == 1 and not resuming):
        return Resize()
    if old == 1:
        differing, generators = _differences_from_rank_0(checkpoint, leaves)
    else:
        differing, generators = _differences_among_writers(old, reader)
    keys = {name for name in differing if _is_key(name, leaves.get(name))}
    constants = {
        name
        for name in differing & leaves.keys() - keys
        if all(_is_constant(reader.index(rank)["leaves"][name]) for rank in range(old))
    }
    if refused := sorted(differing - keys - constants):
        raise UsageError(
            f"{checkpoint.url} was saved at a size of {old} and cannot be loaded at {new}, since "
            f"each process has its own {', '.join(refused[: _leaves.MAX_LISTED])}. Run the "
            f"job at its old size. For a job that may change its size, make such a leaf an array "
            f"that spans all processes, or a function of the step"
        )
    return Resize(keys, constants, generators) if checkpoint.rank >= old else Resize()


def folded(key: Any, checkpoint: Checkpoint) -> Any:
    """Applies `jax.random.fold_in` to `key` with this rank's number, and returns the raw key data.

    This gives a rank that a resize added a key of its own, derived from an old rank's.
    """
    typed = key if _leaves.is_key(key) else jax.random.wrap_key_data(key, impl=_raw_impl(key))
    keys = jax.vmap(lambda one: jax.random.fold_in(one, checkpoint.rank))(typed.reshape(-1))
    return jax.random.key_data(keys.reshape(typed.shape))


def _raw_impl(key: Any) -> str:
    """Returns the name of a raw `uint32` random key's PRNG algorithm, judging by its length."""
    return "threefry2x32" if key.shape[-1] == 2 else "rbg"


def _is_key(name: str, leaf: Any) -> bool:
    """Returns whether a leaf is a JAX random key.

    A raw key, as from `jax.random.PRNGKey`, is recognized by its dtype, its shape, and `key` or
    `rng` in its name.
    """
    is_raw = getattr(leaf, "dtype", None) == "uint32" and leaf.shape[-1:] in ((2,), (4,))
    return _leaves.is_key(leaf) or (is_raw and _RAW_KEY.search(name) is not None)


def _is_constant(entry: Entry) -> bool:
    """Returns whether a saved leaf still had its initial value, which no step had changed.

    `entry` is the leaf's description in a rank's JSON index.
    """
    return "built" in entry and edits.same(entry["built"], entry.get("small"))


def _differences_among_writers(writers: int, reader: Reader) -> tuple[set[str], set[str]]:
    """Returns the names of the leaves and random generators that differ between the saved ranks.

    `writers` is the number of ranks that saved the checkpoint.
    """
    others = range(1, writers)
    first = reader.index(0)
    leaves = set()
    for name, entry in first["leaves"].items():
        if entry.get("where", "own") == "own" or entry.get("local"):
            contents = _contents(reader, name, writers)
            if contents.count(contents[0]) < writers:
                leaves.add(name)
    generators = {
        name
        for name, state in first.get("generators", {}).items()
        if any(reader.index(rank).get("generators", {}).get(name) != state for rank in others)
    }
    return leaves & reader.entries.keys(), generators


def _contents(reader: Reader, name: str, writers: int) -> list[Any]:
    """Returns the value or the checksums of the leaf `name` for each of the ranks that saved it.

    `writers` is the number of those ranks.
    """
    entries = [reader.index(rank)["leaves"].get(name, {"value": None}) for rank in range(writers)]
    has_digests = all("digests" in entry for entry in entries)  # older releases write none

    def content(rank: int, entry: Entry) -> Any:
        if "dtype" not in entry:
            return ascii(_leaves.plain_value(entry))
        return entry["digests"] if has_digests else digests.of(reader.read(name, writer=rank))

    return [content(rank, entry) for rank, entry in enumerate(entries)]


def _differences_from_rank_0(
    checkpoint: Checkpoint, leaves: Mapping[str, Any]
) -> tuple[set[str], set[str]]:
    """Returns the names of the leaves and random generators that differ from rank 0's right now.

    It serves a job that grows from one process, whose checkpoint cannot show what differs between
    ranks. The comparison goes through JAX's key-value store rather than a collective, which a rank
    with an older release of laststep would not join.
    """
    local = {name: digests.of(leaf) for name, leaf in leaves.items() if _leaves.is_local(leaf)}
    own = {"leaves": local, "generators": _generators.capture()}
    if jax.process_count() == 1:
        raise UsageError(
            f"{checkpoint.url} was saved by one process, and these {world_size()} are not one JAX "
            f"cluster: call laststep.jax.initialize(), or run the job at its old size"
        )
    client, key = ocp.multihost.get_jax_distributed_client(), f"laststep/built/{checkpoint.url}"
    if checkpoint.rank == 0:
        client.key_value_set(key, json.dumps(own), allow_overwrite=True)
        return set(), set()
    try:
        theirs = json.loads(client.blocking_key_value_get(key, RANK_0_TIMEOUT_MS))
    except jax.errors.JaxRuntimeError as error:
        raise UsageError(
            "rank 0 did not publish the checksums of its leaves in time, so this rank cannot tell "
            "which leaves are per-process: check that rank 0 is running, and that all pods have "
            "the same release of laststep"
        ) from error
    differing = {
        part: {name for name, value in values.items() if theirs[part].get(name) != value}
        for part, values in own.items()
    }
    return differing["leaves"], differing["generators"]
