"""`State`: a pytree in the job's checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp  # type: ignore[import-untyped]

from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep.jax import _rank_files
from laststep.jax._background import in_background
from laststep.jax._tree import finite
from laststep.jax._tree import leaves as _leaves
from laststep.jax._tree.leaves import Address, name_of
from laststep.jax._tree_state import TreeState

ORBAX_FOLDER = "orbax"


class State(TreeState):
    """Holds a pytree as `value`. Assign it after each step, and read it again after `join`."""

    def __init__(self, tree: Any) -> None:
        _leaves.require_data(tree)
        super().__init__(tree)

    def check_first_step(self) -> None:
        _leaves.require_data(self._value)
        super().check_first_step()

    @functools.cached_property
    def _checkpointer(self) -> Any:
        return ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())

    def save(self, checkpoint: Checkpoint) -> Future[None]:
        """Returns once the arrays are copied to the host, so the next step may donate them."""
        _leaves.require_data(self._value)
        writer, for_orbax = self._begin_index(_rank_files.INDEX), {}
        checks = finite.start(self._value)
        for address, leaf in _leaves.addressed(self._value).items():
            name, data = name_of(address), _leaves.data_of(leaf)
            entry = writer.entries[name]
            if "dtype" not in entry:
                continue
            entry["where"] = _place_for(data, checkpoint)
            if entry["where"] == "orbax":
                for_orbax[address] = data
            elif entry["where"] == "own":
                writer.add_part(name, _rank_files.whole(data.shape), data)
            else:
                for shard in data.addressable_shards:
                    if shard.replica_id == 0:
                        writer.add_part(name, shard.index, shard.data)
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
        """Replace `value`, freeing its arrays first. A refused checkpoint changes nothing."""
        _leaves.require_data(self._value)
        reader = _rank_files.Reader(checkpoint, _rank_files.INDEX)
        uses_orbax = any(entry.get("where") == "orbax" for entry in reader.entries.values())
        if uses_orbax and not (checkpoint.directory / ORBAX_FOLDER).is_dir():
            raise UsageError(f"{checkpoint.url} lacks its {ORBAX_FOLDER} folder")
        with self._saved_structure(checkpoint, reader):
            if self._misfits(reader):
                raise self._misfit_error(checkpoint, reader)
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
        self._take(jax.tree.unflatten(structure, [values[name] for name in names.values()]), load)

    def _from_orbax(
        self, checkpoint: Checkpoint, shardings: Mapping[Address, Any]
    ) -> dict[str, Any]:
        if not shardings:
            return {}
        to_host = ocp.RestoreArgs(restore_type=np.ndarray)
        how = {
            address: to_host if sharding is None else ocp.ArrayRestoreArgs(sharding=sharding)
            for address, sharding in shardings.items()
        }
        arguments = ocp.args.PyTreeRestore(restore_args=_nested(how))
        tree = self._checkpointer.restore(checkpoint.directory / ORBAX_FOLDER, args=arguments)
        return _leaves.named(tree)


def _place_for(data: Any, checkpoint: Checkpoint) -> str:
    alone = jax.process_count() == checkpoint.world_size == 1
    # Orbax would keep only process 0's copy of what each has for itself, and refuses empty arrays.
    if not isinstance(data, jax.Array) or (data.is_fully_addressable and not alone):
        return "own"
    # Orbax also needs one directory for all processes, and object storage is staged in each pod.
    is_staged = "://" in checkpoint.url
    return "ranks" if data.size == 0 or (is_staged and not alone) else "orbax"


def _nested(leaves: Mapping[Address, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*parents, last), leaf in leaves.items():
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[last] = leaf
    return tree


def _from_ranks(reader: _rank_files.Reader, name: str, sharding: Any) -> Any:
    entry = reader.entries[name]
    if "dtype" not in entry:
        return _leaves.plain_value(entry)
    if sharding is None:
        return reader.read(name)
    read = functools.partial(reader.read, name)
    return jax.make_array_from_callback(tuple(entry["shape"]), sharding, read)
