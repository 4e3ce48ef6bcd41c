"""Finds the groups of ranks that this rank is in, from meshes, wrappers and process groups."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh

from laststep.torch._checkpoint.tensors import is_sharded
from laststep.torch._introspection.heap import instances
from laststep.torch._parallel import fsdp1
from laststep.torch._parallel.layout import Group, Role, role_of


def is_mesh(value: Any) -> bool:
    """Returns whether `value` is a `DeviceMesh`."""
    return distributed.is_available() and isinstance(value, DeviceMesh)


def is_process_group(value: Any) -> bool:
    """Returns whether `value` is a `ProcessGroup`."""
    return distributed.is_available() and isinstance(value, distributed.ProcessGroup)


def ranks_of(group: Any) -> tuple[int, ...]:
    """Returns the ranks of a process group, or of all dimensions of a mesh."""
    if is_mesh(group):
        return tuple(group.mesh.flatten().tolist())
    return tuple(distributed.get_process_group_ranks(group))


def dimensions(mesh: Any, *, held: bool = True) -> Iterator[Group]:
    """Yields, for each dimension of a `DeviceMesh`, the group of ranks that includes this rank.

    If `mesh` is a slice of a larger mesh, that mesh's groups follow. `held` is false for a mesh
    that was merely found in memory, and that the State's items may not use.
    """
    root = getattr(mesh, "_root_mesh", None)
    for each in [mesh] if root is None else [mesh, root]:
        coordinate = each.get_coordinate()
        for axis in range(each.ndim if coordinate is not None else 0):
            index = [slice(None) if other == axis else at for other, at in enumerate(coordinate)]
            ranks = tuple(each.mesh[tuple(index)].tolist())
            if each.mesh_dim_names:
                name = each.mesh_dim_names[axis]
                yield Group(name, role_of(name), ranks, held)
            else:
                yield Group("an unnamed mesh dimension", Role.UNKNOWN, ranks, held)


def fsdp_groups(modules: Iterable[nn.Module]) -> list[Any]:
    """Returns the parameter groups that `fully_shard` manages in these modules."""
    parts = (part for module in modules for part in module.modules())
    states = [part._get_fsdp_state() for part in parts if hasattr(type(part), "_get_fsdp_state")]  # type: ignore[operator]
    # A module has one group at most in earlier releases of PyTorch.
    lists = (
        vars(s).get("_fsdp_param_groups") or [vars(s).get("_fsdp_param_group")] for s in states
    )
    return [group for groups in lists for group in groups if group is not None]


def groups_of(modules: list[nn.Module], tensors: Iterable[Any], wrappers: list[Any]) -> list[Group]:
    """Returns every group of ranks that this rank is known to belong to.

    The groups that the given modules, tensors and DDP wrappers use come first. Other meshes and
    pipeline stages are found on the heap, since no reference leads to them from a model.
    """
    fsdp = {group.mesh_info.mesh for group in fsdp_groups(modules)}
    reducing = [Group("fully_shard's mesh", Role.DATA, ranks_of(mesh)) for mesh in fsdp]
    reducing += [Group("DDP's group", Role.DATA, ranks_of(w.process_group)) for w in wrappers]
    units = (unit for module in modules for unit in fsdp1.Units(module).wrappers())
    flat = dict.fromkeys(ranks for unit in units for ranks in fsdp1.groups_of(unit))
    reducing += [Group("FullyShardedDataParallel's group", Role.DATA, ranks) for ranks in flat]
    sharded = {each.device_mesh for each in tensors if is_sharded(each)}
    held = [group for mesh in fsdp | sharded for group in dimensions(mesh)]
    found = reducing + _with_roles(held, sharded, reducing)
    stage = getattr(
        sys.modules.get("torch.distributed.pipelining.stage"), "_PipelineStageBase", None
    )
    for each in instances((DeviceMesh, *filter(None, [stage])), modules):
        if is_mesh(each):
            found += dimensions(each, held=False) if _is_current(each) else ()
        elif _is_live(group := each.group or distributed.group.WORLD):
            found.append(Group("the pipeline's group", Role.MODEL, ranks_of(group)))
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    for ranks in distributed.distributed_c10d._world.pg_group_ranks.values():
        if (
            rank in ranks
            and len(ranks) < world_size
            and all(g.ranks != tuple(ranks) for g in found)
        ):
            found.append(
                Group(f"the process group {list(ranks)}", Role.UNKNOWN, tuple(ranks), False)
            )
    return found


def _with_roles(groups: list[Group], sharded: set[Any], reducing: list[Group]) -> list[Group]:
    """Returns `groups`, with those that must be tensor parallel marked as `Role.MODEL`.

    That is a group of unknown role that is a dimension of one of the DTensor meshes in `sharded`,
    and across which DDP and FSDP do not average gradients. `reducing` has the groups of those two.
    """
    reduced = {rank for group in reducing for rank in group.ranks}
    splitting = {g.ranks for mesh in sharded for g in list(dimensions(mesh))[: mesh.ndim]}
    return [
        Group(each.name, Role.MODEL, each.ranks)
        if each.role is Role.UNKNOWN
        and each.ranks in splitting
        and len(reduced & set(each.ranks)) == 1
        else each
        for each in groups
    ]


def _is_current(mesh: Any) -> bool:
    """Returns whether a mesh is fully built, and fits the default process group that exists now."""
    has_groups = hasattr(mesh, "_dim_group_names") or hasattr(mesh, "_dim_group_infos")
    return has_groups and int(mesh.mesh.max()) < distributed.get_world_size()


def _is_live(group: Any) -> bool:
    """Returns whether a process group has not been destroyed."""
    return group in distributed.distributed_c10d._world.pg_group_ranks
