"""Defines `ManagedState`, which saves through a script's own Orbax `CheckpointManager`."""

from __future__ import annotations

import collections
import json
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp  # type: ignore[import-untyped]

from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep.jax import _rank_files, _resize
from laststep.jax._background import in_background
from laststep.jax._tree import digests, finite, forms
from laststep.jax._tree import leaves as _leaves
from laststep.jax._tree.leaves import name_of
from laststep.jax._tree_state import Load, TreeState
from laststep_common.formats.files import rank_folder

POINTER = "manager.json"
"""The file in the job's checkpoint that has the Orbax manager's directory and the save's UUID."""
TAG = "laststep_uuid"
"""The key in an Orbax step's custom metadata that holds the UUID of the job's checkpoint."""

log = logging.getLogger("laststep")


class ManagedState(TreeState):
    """Saves a pytree with the script's own Orbax `CheckpointManager`, at the job's steps.

    It is used like `State`. The arrays stay in the manager's directory and layout. The job's
    checkpoint only points to them, and is committed when the manager has finished writing. A resume
    restores that step, not `manager.latest_step()`. Remove the script's own calls of `manager.save`
    and `manager.restore`.

    Args:
        tree: The training state as the script builds it for step 0.
        manager: An `orbax.checkpoint.CheckpointManager` whose directory outlasts the pods. The
            manager alone deletes its steps, so set its `max_to_keep` above `checkpoint.keep`.
        save_args: A function from `value` to the `args` of `manager.save`.
        restore_args: A function from `value` to the `args` of `manager.restore`. It gets a
            `jax.ShapeDtypeStruct` in place of each array that has been freed.

    Attributes:
        value: The current pytree. Read it after `laststep.join`, and assign it in every step.

    Raises:
        UsageError: The manager keeps fewer than two steps, so it would delete the step that the
            job resumes from before the next one is committed.

    Example:
        ```python
        options = ocp.CheckpointManagerOptions(max_to_keep=4)
        manager = ocp.CheckpointManager(directory, options=options)
        state = laststep.jax.ManagedState(tree, manager)
        for step in laststep.join(state).steps(10_000):
            state.value = train_step(state.value, batch_at(step))
        ```
    """

    def __init__(
        self,
        tree: Any,
        manager: Any,
        save_args: Callable[[Any], Any] = ocp.args.StandardSave,
        restore_args: Callable[[Any], Any] = ocp.args.StandardRestore,
    ) -> None:
        _require_two_kept_steps(manager._options)
        # With the script's own arguments, or an abstract tree, Orbax decides what is restored.
        only_data = 0 < len(_leaves.named(tree)) == len(jax.tree.leaves(tree))
        super().__init__(tree, loads_whole=only_data and restore_args is ocp.args.StandardRestore)
        self._manager, self._save_args, self._restore_args = manager, save_args, restore_args
        self._newest: tuple[int, str] | None = None
        """The step and the checkpoint UUID of the manager's last save that the job may commit."""
        self._checksums: dict[str, dict[str, int]] = {}
        """The checksums of that save's arrays, by name, if this process has made it."""

    def save(self, checkpoint: Checkpoint) -> Future[None]:
        """Has the manager save `value` at the checkpoint's step. The job calls this method.

        Args:
            checkpoint: The checkpoint that is to point to the manager's step.

        Returns:
            A future that completes when the manager has finished and the pointer is written. It
            fails if the manager's preservation policy deletes the new step, or if the arrays have
            changed since an earlier save of the same step.

        Raises:
            UsageError: The manager already has this step, and laststep did not save it.
        """
        manager, step, writer = self._manager, checkpoint.step, self._index_for(checkpoint)
        checks = finite.start(self._value)
        if self._newest and self._newest[0] == step and step in manager.all_steps():
            tag = self._newest[1]  # a manager holds a step once, and this one must not go
        else:
            self._delete_uncommitted_step(step)
            tag = checkpoint.uuid
            arguments = self._save_args(self._value)
            metrics = dict(checkpoint.metrics) or None
            manager.save(
                step, args=arguments, metrics=metrics, force=True, custom_metadata={TAG: tag}
            )

        def finish() -> None:
            self._record_checksums(writer, step, is_new=tag == checkpoint.uuid)
            self._finite.mark(checkpoint, checks)
            writer.write(checkpoint)
            manager.wait_until_finished()
            kept = manager.all_steps()
            if checkpoint.rank == 0 and self._newest and self._newest[0] not in kept:
                log.error(
                    "step %d is gone from %s before step %d is committed, and until a commit the "
                    "job cannot resume: have the manager keep its two newest steps",
                    self._newest[0],
                    manager.directory,
                    step,
                )
            if step not in kept:
                raise UsageError(
                    f"the manager's preservation policy has deleted step {step}, which was just "
                    "saved: have the manager keep its two newest steps"
                )
            self._newest = step, tag
            if checkpoint.rank == 0:
                pointer = {"version": 1, "directory": str(manager.directory), "tag": tag}
                (checkpoint.directory / POINTER).write_text(json.dumps(pointer))

        return in_background(finish)

    def load(self, checkpoint: Checkpoint) -> None:
        """Replaces `value` with the manager's step that a checkpoint points to.

        `laststep.join` calls this method on a resume. A script may call it after its loop, to load
        the best checkpoint.

        Args:
            checkpoint: The checkpoint to read.

        Raises:
            UsageError: A `ManagedState` did not write the checkpoint, the manager no longer has its
                step, or `State.load` would refuse the tree.
        """
        manager, step, path = self._manager, checkpoint.step, checkpoint.directory / POINTER
        if not path.exists():
            raise UsageError(
                f"{checkpoint.url} was not written by laststep.jax.ManagedState: load it with the "
                "kind of state that saved it, or start this run under another checkpoint.path"
            )
        pointer = json.loads(path.read_text())
        if step not in manager.all_steps() or self._tag_of(step) != pointer["tag"]:
            raise UsageError(
                f"the job resumes from step {step}, which was saved in {pointer['directory']}, but "
                f"{manager.directory} does not have that save. Keep the manager's directory on a "
                f"lasting volume, with a max_to_keep above the job's checkpoint.keep"
            )
        if _has_index(checkpoint):
            self._restore(checkpoint, _rank_files.Reader(checkpoint, _rank_files.MANAGED_INDEX))
        else:
            self._install(manager.restore(step, args=self._restore_args(self._value)), None)
        self._newest, self._checksums = (step, pointer["tag"]), {}

    def _record_checksums(self, writer: _rank_files.Writer, step: int, is_new: bool) -> None:
        """Records the checksums of a saved step's arrays, or checks them if it is saved again.

        An Orbax manager holds each step once, so a second save of `step` (`is_new` is false) reuses
        the arrays of the first. Raises `UsageError` if the arrays have changed in between.
        """
        now = {
            name: {region: int(jax.device_get(each)) for region, each in entry["digests"].items()}
            for name, entry in writer.entries.items()
            if entry.get("where") == "manager"
        }
        if is_new:
            self._checksums = now
        for name, before in self._checksums.items():
            if digests.disagree(before, now.get(name, {})):
                raise UsageError(
                    f"{name} has changed since step {step} was saved, and an Orbax manager holds "
                    "each step once: change state.value before job.save(), or after job.finish()"
                )

    def _index_for(self, checkpoint: Checkpoint) -> _rank_files.Writer:
        """Returns a `Writer` for this rank's JSON index, which describes the leaves being saved.

        With several ranks, the `Writer` also gets this rank's NumPy arrays, because Orbax keeps
        only process 0's copy of those.
        """
        writer = self._begin_index(_rank_files.MANAGED_INDEX)
        for name, leaf in _leaves.named(self._value).items():
            entry = writer.entries[name]
            if "dtype" not in entry:
                continue
            entry.update(where="manager", local=_leaves.is_local(leaf))
            # Of what each process has on its host, the manager keeps only process 0's copy.
            if checkpoint.world_size > 1 and not isinstance(leaf, jax.Array):
                entry["where"] = "own"
                writer.add_part(name, _rank_files.whole(leaf.shape), leaf)
        return writer

    def _restore(self, checkpoint: Checkpoint, reader: _rank_files.Reader) -> None:
        """Restores the pytree from Orbax, each leaf with its saved type, dtype and sharding."""
        with self._saved_structure(checkpoint, reader):
            if not (fits := not self._mismatches(reader)):
                self._refuse_other_shapes(checkpoint, reader)
            load = self._plan_load(checkpoint, reader)
        if not fits:
            # Orbax may still load it, by a cast or in part. If not, nothing may be lost.
            keep = set(load.targets)
        elif self._restore_args is ocp.args.StandardRestore:
            keep = set()
        else:
            # The script's own arguments may leave out frozen weights, which it then still needs.
            keep = {name for name in load.targets if reader.entries[name].get("fate") == "leaf"}
        arguments = self._restore_args(_template(self._value, load, concrete=keep))
        if fits:
            self._value = None
        load.free_arrays(keep)
        restored = self._manager.restore(checkpoint.step, args=arguments)
        del arguments

        # A `Composite` is no pytree, and its items may wrap the tree or be its parts.
        is_composite = isinstance(restored, ocp.args.Composite)
        tree = dict(restored.items()) if is_composite else restored
        leaves = _leaves.addressed(tree)
        names = _match(leaves, load.targets, may_be_wrapped=is_composite)
        values = {name: _rank_value_or(leaves[at], reader, name) for at, name in names.items()}
        self._finish_load(load, values)
        leaves.update({address: values[name] for address, name in names.items()})
        tree = jax.tree.unflatten(jax.tree.structure(tree), leaves.values())
        self._install(ocp.args.Composite(**tree) if is_composite else tree, load)

    def _refuse_other_shapes(self, checkpoint: Checkpoint, reader: _rank_files.Reader) -> None:
        """Raises `UsageError` if a JAX array in the pytree has another shape in the checkpoint.

        Orbax's `StandardRestore` would fail on such an array. Nothing is raised if the script gave
        its own `restore_args`, which may handle it.
        """
        resized = [
            name
            for name, leaf in _leaves.named(self._value).items()
            if isinstance(leaf, jax.Array) and "shape" in reader.entries.get(name, {})
            if reader.entries[name]["shape"] != _leaves.describe(leaf)["shape"]
        ]
        if resized and self._restore_args is ocp.args.StandardRestore:
            raise self._mismatch_error(checkpoint, reader)

    def _delete_uncommitted_step(self, step: int) -> None:
        """Deletes the Orbax manager's save of `step`, if an earlier attempt left it uncommitted.

        Raises `UsageError` if the step is there and laststep did not save it.
        """
        if step not in self._manager.all_steps():
            return
        self._manager.wait_until_finished()
        # Every process reads the tag before process 0 deletes it.
        has_tag = self._tag_of(step) is not None
        ocp.multihost.sync_global_processes("laststep:tag")
        if not has_tag:
            raise UsageError(
                f"{self._manager.directory} already has a step {step} that laststep did not save: "
                f"remove the script's own manager.save(), or continue that run with join(step=)"
            )
        self._manager.delete(step)

    def _tag_of(self, step: int) -> str | None:
        """Returns the UUID of the job's checkpoint for which Orbax's `step` was saved.

        It is in the step's custom metadata. A step that laststep did not save gives `None`.
        """
        return (self._manager.metadata(step).custom_metadata or {}).get(TAG)


def _has_index(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint has the JSON files in which ranks describe the pytree.

    Checkpoints written by laststep 0.1.0 have none.
    """
    resized = checkpoint.world_size != _resize.world_size()
    ranks = range(checkpoint.world_size) if resized else [checkpoint.rank]
    folders = (checkpoint.directory / rank_folder(rank) for rank in ranks)
    return all((folder / _rank_files.MANAGED_INDEX).exists() for folder in folders)


def _template(tree: Any, load: Load, concrete: set[str]) -> Any:
    """Returns the pytree that tells Orbax the shapes, dtypes and shardings to restore.

    It is `tree` with a placeholder for each leaf that `load` restores. The leaves named in
    `concrete` keep their real values.
    """
    leaves = []
    for address, leaf in _leaves.addressed(tree).items():
        name = name_of(address)
        if name in load.targets and name not in concrete:
            leaf = _placeholder(load.reader.entries[name], load.targets[name])
        leaves.append(leaf)
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _placeholder(entry: _rank_files.Entry, target: forms.Target) -> Any:
    """Returns a stand-in that tells Orbax a leaf's shape, dtype and sharding.

    For a JAX array other than a random key, it holds no device memory.
    """
    if "dtype" not in entry:
        return _leaves.plain_value(entry)
    shape, dtype = entry["shape"], jax.numpy.dtype(entry["dtype"])
    if target.kind != "jax" or target.key is not None:
        return forms.in_form(np.zeros(shape, dtype), target)
    # Without a sharding, Orbax would use the saved one, whose devices may be gone.
    sharding = target.sharding or jax.device_put(np.float32(0)).sharding
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)  # type: ignore[no-untyped-call]


def _match(
    leaves: Mapping[_leaves.Address, Any], names: Mapping[str, Any], may_be_wrapped: bool
) -> dict[_leaves.Address, str]:
    """Matches the leaves that Orbax has restored with the `names` under which they were saved.

    It returns a dict from a leaf's path to its name. `may_be_wrapped` allows the paths to have an
    extra first key, as the items of an Orbax `Composite` do.
    """
    restored = [address for address, leaf in leaves.items() if _leaves.is_data(leaf)]
    matched = {address: name_of(address) for address in restored if name_of(address) in names}
    if matched or not may_be_wrapped:
        return matched
    inner = {address: name_of(address[1:]) for address in restored}
    counts = collections.Counter(inner.values())
    return {at: name for at, name in inner.items() if name in names and counts[name] == 1}


def _rank_value_or(restored: Any, reader: _rank_files.Reader, name: str) -> Any:
    """Returns the leaf `name` as this rank saved it in its own folder, or else `restored`.

    `restored` is the value from Orbax, which keeps only process 0's copy of a host value.
    """
    entry = reader.entries[name]
    if "dtype" not in entry:
        return _leaves.plain_value(entry)
    return reader.read(name) if entry["where"] == "own" else restored


def _require_two_kept_steps(options: Any) -> None:
    """Raises `UsageError` if a manager with these options keeps fewer than two steps."""
    policy = options.preservation_policy
    count = options.max_to_keep if policy is None else getattr(policy, "n", None)
    if count is not None and count < 2:
        name = "max_to_keep" if policy is None else f"{type(policy).__name__}.n"
        raise UsageError(
            f"the manager's {name} is {count}, so it would delete the step that the job resumes "
            f"from before the next is committed: set it above checkpoint.keep, and to at least 2"
        )
