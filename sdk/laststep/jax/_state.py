"""Defines `State`, which saves a pytree in the job's checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp  # type: ignore[import-untyped]

from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep.jax import _rank_files, _weights
from laststep.jax._background import in_background
from laststep.jax._tree import finite, forms
from laststep.jax._tree import leaves as _leaves
from laststep.jax._tree.leaves import Address, name_of
from laststep.jax._tree_state import TreeState
from laststep_common.formats import shared_memory

ORBAX_FOLDER = "orbax"
_INDEX_BYTES = 1 << 20


class State(TreeState):
    """Saves a pytree in the job's checkpoints, and restores it when the job resumes.

    The tree is the attribute `value`. Read `value` after `laststep.join`, which replaces it on a
    resume, and assign it in every step. The first step of each attempt raises `UsageError` if the
    script does not, or if it updates an Optax state that is outside the tree.

    Arrays that span processes load at any number of processes. Each rank saves its own copy of all
    other leaves, and of the global generators of `random` and `numpy.random`. At the same number of
    processes, each leaf comes back with the type, dtype, weak type and sharding that the last step
    gave it.

    Args:
        tree: The training state as the script builds it for step 0. Each leaf must be a JAX array,
            a random key, a NumPy array of numbers, a number, a string or bytes.
        weights: The paths of the subtrees that `checkpoint.initWeightsOnly` loads, with slashes
            between their keys. By default that is the outermost `params` or `model`, with any
            `batch_stats` beside it.

    Attributes:
        value: The current pytree.

    Raises:
        UsageError: A leaf has another type, or two leaves have the same path.

    Example:
        ```python
        laststep.jax.initialize()
        state = laststep.jax.State({"params": params, "optimizer": moments, "key": key})
        for step in laststep.join(state).steps(10_000):
            state.value = train_step(state.value, batch_at(step))
        ```
    """

    # A save to memory is never in a shared directory, so several processes write it without Orbax.
    allows_frequent_saves = frequent_saves_need_no_sharing = saves_alone = True

    def __init__(self, tree: Any, *, weights: Sequence[str] | None = None) -> None:
        _leaves.require_data(tree)
        super().__init__(tree)
        self._memory: Path | None = None
        self._weights = [weights] if isinstance(weights, str) else weights

    def use_memory_tier(self, folder: Path) -> None:
        """Has the size of each save announced in the memory tier, whose root is `folder`."""
        self._memory = folder

    def prepare(self) -> None:
        """Compiles what a save computes, and says how much memory it needs. The job calls this."""
        super().prepare()
        self._announce_size()

    def _announce_size(self) -> None:
        if self._memory:
            arrays = (leaf for leaf in jax.tree.leaves(self._value) if hasattr(leaf, "dtype"))
            size = sum(_written_bytes(_leaves.data_of(each)) for each in arrays)
            # The arrays are copied to the host, and from there into the file.
            shared_memory.announce(self._memory, 2 * size + _INDEX_BYTES)

    def check_first_step(self) -> None:
        """Raises `UsageError` if the attempt's first step left training state outside `value`.

        A checkpoint would lack that state. The job calls this method once in each attempt.
        """
        _leaves.require_data(self._value)
        super().check_first_step()

    @functools.cached_property
    def _checkpointer(self) -> Any:
        return ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())

    def save(self, checkpoint: Checkpoint) -> Future[None]:
        """Starts writing `value` into a checkpoint. The job calls this method.

        It returns once the arrays are copied to the host, so the next step may donate them.

        Args:
            checkpoint: The checkpoint to write.

        Returns:
            A future that completes when this rank's files are written.

        Raises:
            UsageError: A step has added a leaf of a type that cannot be saved.
        """
        _leaves.require_data(self._value)
        writer, for_orbax = self._begin_index(_rank_files.INDEX), {}
        checks = finite.start(self._value)
        self._announce_size()
        parts: list[tuple[str, _rank_files.Region, Any]] = []
        for address, leaf in _leaves.addressed(self._value).items():
            name, data = name_of(address), _leaves.data_of(leaf)
            entry = writer.entries[name]
            if "dtype" not in entry:
                continue
            entry["where"] = _location_for(data, checkpoint)
            if entry["where"] == "orbax":
                for_orbax[address] = data
            elif entry["where"] == "own":
                parts.append((name, _rank_files.whole(data.shape), data))
            else:
                first = (shard for shard in data.addressable_shards if shard.replica_id == 0)
                parts += [(name, shard.index, shard.data) for shard in first]
        for *_, part in parts:  # so that all devices copy at once, and not one shard at a time
            if isinstance(part, jax.Array):
                part.copy_to_host_async()
        for name, region, part in parts:
            writer.add_part(name, region, part)
        if uses_orbax := bool(for_orbax):
            arguments = ocp.args.PyTreeSave(_nested(for_orbax))
            self._checkpointer.save(checkpoint.directory / ORBAX_FOLDER, args=arguments)

        def finish() -> None:
            self._finite.mark(checkpoint, checks)
            writer.write(checkpoint)
            if uses_orbax:
                self._checkpointer.wait_until_finished()

        return in_background(finish)

    def load(self, checkpoint: Checkpoint) -> None:
        """Replaces `value` with the tree in a checkpoint, freeing the old arrays before it reads.

        `laststep.join` calls this method on a resume. A script may call it after its loop, to load
        the best checkpoint. A checkpoint that is refused leaves `value` as it was.

        Args:
            checkpoint: The checkpoint to read.

        Raises:
            UsageError: A `State` did not write the checkpoint; its leaves do not fit the tree; it
                holds per-process leaves of another number of processes; or the script now builds
                another value for a hyperparameter that the steps change.

        Example:
            ```python
            if job.best is not None:
                state.load(job.best)
            ```
        """
        _leaves.require_data(self._value)
        reader = _rank_files.Reader(checkpoint, _rank_files.INDEX)
        uses_orbax = any(entry.get("where") == "orbax" for entry in reader.entries.values())
        if uses_orbax and not (checkpoint.directory / ORBAX_FOLDER).is_dir():
            raise UsageError(
                f"{checkpoint.url} lacks its {ORBAX_FOLDER} folder, which holds the arrays: "
                "restore that folder, or roll back to an earlier checkpoint"
            )
        with self._saved_structure(checkpoint, reader):
            if self._mismatches(reader):
                raise self._mismatch_error(checkpoint, reader)
            load = self._plan_load(checkpoint, reader)
        structure = jax.tree.structure(self._value)
        names = {address: name_of(address) for address in _leaves.addressed(self._value)}
        in_orbax = {
            address: load.targets[name].sharding
            for address, name in names.items()
            if reader.entries[name].get("where") == "orbax"
        }

        self._value = None
        load.free_arrays()
        values = self._from_orbax(checkpoint, in_orbax)
        for name in names.values():
            if name not in values:
                values[name] = _from_ranks(reader, name, load.targets[name].sharding)
        self._finish_load(load, values)
        self._install(
            jax.tree.unflatten(structure, [values[name] for name in names.values()]), load
        )

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Replaces only the weights in `value`, for `checkpoint.initWeightsOnly`.

        The job calls this method. Each weight keeps the type and sharding that it was built with.

        Args:
            checkpoint: A checkpoint of another run's `State`, with the weights at the same paths.

        Raises:
            UsageError: It is not clear which leaves are the weights, or they do not fit.
        """
        reader = _rank_files.Reader(checkpoint, _rank_files.INDEX)
        leaves = _leaves.addressed(self._value)
        addresses = {name_of(address): address for address in leaves}
        old = {name: leaves[addresses[name]] for name in _weights.select(addresses, self._weights)}
        if lines := _weights.misfits(
            {n: _leaves.describe(x) for n, x in old.items()}, reader.entries
        ):
            raise UsageError(
                f"the weights at {checkpoint.url} do not fit the tree. Build them as that run did, "
                "and leave new parts out of the State's weights=:\n"
                + "\n".join(lines[: _leaves.MAX_LISTED])
            )
        # With no saved entry, the target is the form in which the script has built the leaf.
        targets = {n: forms.target_for(x, None, _leaves.describe(x), False) for n, x in old.items()}
        in_orbax = [name for name in old if reader.entries[name].get("where") == "orbax"]
        shardings = {addresses[name]: targets[name].sharding for name in in_orbax}
        values = self._from_orbax(checkpoint, shardings, is_partial=True)
        for name, target in targets.items():
            value = (
                values.pop(name) if name in values else _from_ranks(reader, name, target.sharding)
            )
            if target.kind != "plain":
                value = value.astype(_leaves.data_of(old[name]).dtype)
            leaves[addresses[name]] = forms.in_form(value, target)
        self._value = jax.tree.unflatten(jax.tree.structure(self._value), leaves.values())
        self._must_be_read = self._joined
        if self._first_step:
            self._first_step.begin_from(self._value)

    def _from_orbax(
        self, checkpoint: Checkpoint, shardings: Mapping[Address, Any], is_partial: bool = False
    ) -> dict[str, Any]:
        """Reads arrays from the checkpoint's Orbax folder, and returns them by leaf name.

        `shardings` has the path of each leaf to read, with the sharding to give it, or with `None`
        to get a NumPy array. `is_partial` says that the folder may hold other leaves too.
        """
        if not shardings:
            return {}
        to_host = ocp.RestoreArgs(restore_type=np.ndarray)
        how = {
            address: to_host if sharding is None else ocp.ArrayRestoreArgs(sharding=sharding)
            for address, sharding in shardings.items()
        }
        partial = {"item": _nested(dict.fromkeys(how, 0)), "partial_restore": True}
        arguments = ocp.args.PyTreeRestore(
            restore_args=_nested(how), **partial if is_partial else {}
        )
        tree = self._checkpointer.restore(checkpoint.directory / ORBAX_FOLDER, args=arguments)
        return _leaves.named(tree)


def _location_for(data: Any, checkpoint: Checkpoint) -> str:
    """Returns where in a checkpoint the array `data` is to be written.

    `orbax` means Orbax's folder. `own` means that this rank writes the whole array to its own
    folder, and `ranks` that each rank writes its shards to its own folder.
    """
    alone = jax.process_count() == checkpoint.world_size == 1
    # Orbax would keep only process 0's copy of what each has for itself, and refuses empty arrays.
    if not isinstance(data, jax.Array) or (data.is_fully_addressable and not alone):
        return "own"
    # Orbax also needs one directory for all processes, which a save in each pod lacks.
    return "orbax" if data.size and (checkpoint.shared or alone) else "ranks"


def _written_bytes(data: Any) -> int:
    """Returns how many bytes of an array this process writes in a save to memory."""
    if not isinstance(data, jax.Array) or data.is_fully_addressable:
        return int(data.nbytes)
    return sum(shard.data.nbytes for shard in data.addressable_shards if shard.replica_id == 0)


def _nested(leaves: Mapping[Address, Any]) -> dict[str, Any]:
    """Builds nested dicts from a flat mapping: `{("a", "b"): x}` becomes `{"a": {"b": x}}`."""
    tree: dict[str, Any] = {}
    for (*parents, last), leaf in leaves.items():
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[last] = leaf
    return tree


def _from_ranks(reader: _rank_files.Reader, name: str, sharding: Any) -> Any:
    """Reads a leaf that was saved in the ranks' own folders rather than through Orbax.

    The result is a JAX array with `sharding`, or a host value if `sharding` is `None`.
    """
    entry = reader.entries[name]
    if "dtype" not in entry:
        return _leaves.plain_value(entry)
    if sharding is None:
        return reader.read(name)
    read = functools.partial(reader.read, name)
    return jax.make_array_from_callback(tuple(entry["shape"]), sharding, read)
