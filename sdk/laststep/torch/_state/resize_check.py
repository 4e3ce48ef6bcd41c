"""Rejects a checkpoint if, after a change of world size or mesh, ranks would load wrong weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from laststep.checkpoint import Checkpoint
from laststep.torch._changes.edits import summarize
from laststep.torch._checkpoint.tensors import is_sharded, references
from laststep.torch._parallel import fsdp1, mesh, resize
from laststep.torch._parallel.layout import all_data_parallel
from laststep.torch._parallel.ranks import rank_and_world_size
from laststep.torch._parallel.topology import Topology, parameters_differ
from laststep.torch._state.deepspeed.optimizer import EngineOptimizer
from laststep.torch._state.items import Container, Item, Module
from laststep.torch._state.optimizers import OpaqueOptimizer, ZeroOptimizer
from laststep.torch._state.run_changes import RunChanges
from laststep_common.formats.tensor_files import Stored


def require_replicas(
    items: list[Item],
    run: RunChanges,
    topology: Topology,
    checkpoint: Checkpoint,
    stored: Stored,
    source: resize.Source,
) -> None:
    """Raises `ValueError` if a checkpoint cannot be loaded with the job's new size or mesh.

    After a resize, this rank loads `stored`, the files of the old rank that `source` names. That is
    right only if all old ranks with the same part of the model had equal weights.
    """
    reason = next(_reasons(items, run, topology, stored, source), None)
    if reason:
        raise ValueError(
            f"{checkpoint.url} holds state that is tied to its {stored.world_size} ranks and their "
            f"mesh, and cannot be loaded by these {rank_and_world_size()[1]}: {reason}. Go back to "
            "that size. A job can change its data-parallel size if its State knows the mesh, and "
            "any other size if what is split across it is a DTensor."
        )


def _reasons(
    items: list[Item], run: RunChanges, topology: Topology, stored: Stored, source: resize.Source
) -> Iterator[str]:
    """Yields each reason why the checkpoint cannot be loaded with another world size or mesh."""
    if any(saved["kind"] == ZeroOptimizer.kind for saved in stored.index["items"].values()):
        yield "it has a ZeroRedundancyOptimizer"
    for saved in stored.index["items"].values():
        if saved["kind"] == EngineOptimizer.kind and saved["value"]["is_partitioned"]:
            yield f"it has the partitions of DeepSpeed's ZeRO stage {saved['value']['stage']}"
    optimizers = [item.value for item in items if isinstance(item, OpaqueOptimizer)]
    trained = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
    records = stored.index.get("run", {})
    wanted: dict[str, Sequence[str] | None] = {}
    for item in (each for each in items if each.name in stored.index["items"]):
        if isinstance(item, Module):
            pending = records.get(item.name, {}).get("attributes", {}).get("gradients")
            if any(references(pending)) and item.units.wrappers():
                yield "it has FullyShardedDataParallel's gradients from between two updates"
            # A moving average may be kept up on one rank alone, and follows the model's layout.
            untrained = trained and trained.isdisjoint(map(id, item.value.parameters()))
            if not (untrained and _is_updated(stored, item.name, records)):
                wanted[item.name] = _weights(item, topology.wrapped)
        elif _is_trained(item, run) and not _has_flat_state(item, stored):
            wanted[item.name] = None
    for other in source.compared:
        if names := list(resize.unequal_tensors(stored.directory, stored, other, wanted)):
            yield f"its ranks {stored.rank} and {other} differ in {summarize(names)}"
    rank, world_size = rank_and_world_size()
    layout = topology.layout or all_data_parallel(world_size)
    peers = layout.rows[layout.place(rank)[0]]
    if source.replicas == 1 and len(peers) > 1 and mesh.is_distributed():
        # With one saved replica there is nothing to compare in the checkpoint, so the ranks compare
        # the parameters that the script has just built.
        modules = [item.value for item in items if isinstance(item, Module) and item.name in wanted]
        own = [p for module in modules for p in module.parameters() if not is_sharded(p)]
        if parameters_differ([each for each in own if not fsdp1.is_flattened(each)], peers):
            yield "the script builds other parameters on each rank, and one rank wrote them"


def _is_trained(item: Item, run: RunChanges) -> bool:
    """Returns whether an item that is not a module is an optimizer, or holds trainable tensors."""
    if isinstance(item, Container):
        return any(each.requires_grad for each in item.tensors())
    return isinstance(item, OpaqueOptimizer) or run.holds_parameters(item.name)


def _has_flat_state(item: Item, stored: Stored) -> bool:
    """Returns whether an item is an optimizer whose state FSDP1 has sharded in the checkpoint.

    Each rank then lists only the parameters of which it has a part, so no two can be compared.
    """
    saved = stored.index["items"][item.name]["value"]
    if not isinstance(item, OpaqueOptimizer):
        return False
    return "elsewhere" in saved or any("flat" in each for each in references(saved))


def _is_updated(stored: Stored, name: str, records: Any) -> bool:
    """Returns whether rank 0's module `name` had changed between `join` and the checkpoint.

    For a module that no optimizer trains, that suggests a moving average of the weights. `stored`
    is one rank's part of the checkpoint, and `records` is that rank's result of `RunChanges.save`.
    """
    first = Stored(stored.directory).index.get("run", {}) if stored.rank else records
    # A checkpoint that does not say is taken to be of a moving average.
    return bool(first.get(name, {}).get("changed", True))


def _weights(item: Module, wrapped: set[int]) -> list[str]:
    """Returns the `state_dict` keys of a module that must be equal on all data-parallel ranks.

    Those are its parameters and, without DDP or FSDP, its buffers of two or more dimensions.
    `wrapped` has the `id` of each parameter under DDP.
    """
    entries = item.entries()
    is_wrapped = any(id(each) in wrapped or is_sharded(each) for each in entries.values())
    is_wrapped = is_wrapped or bool(item.units.wrappers())
    return [
        key
        for key, value in entries.items()
        if isinstance(value, nn.Parameter)
        or (torch.is_tensor(value) and value.dim() > 1 and not is_wrapped)
    ]
