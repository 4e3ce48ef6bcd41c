"""Decides which ranks are data parallel, from a State's arguments or else from its items."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from laststep.errors import UsageError
from laststep.torch._changes.digests import digest
from laststep.torch._parallel import mesh, peers
from laststep.torch._parallel.groups import dimensions, groups_of, is_mesh, is_process_group
from laststep.torch._parallel.layout import Layout, UnclearLayout, all_data_parallel
from laststep.torch._parallel.ranks import rank_and_world_size

_COMPARED = 16


def is_topology(value: Any) -> bool:
    """Returns whether an argument of `State` is a mesh or a process group, and so is no item."""
    return is_mesh(value) or is_process_group(value)


class Topology:
    """Works out and remembers, for one State, which ranks are data parallel.

    `arguments` has the State's `mesh=` or `data_parallel=` argument, if it was given one.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        for name in arguments.keys() - {"mesh", "data_parallel"}:
            raise TypeError(
                f"{name} is a mesh or a process group, which has no state. Pass the job's whole "
                "mesh as mesh=, or the ranks that take different samples as data_parallel="
            )
        self._mesh, self.is_named = arguments.get("mesh"), bool(arguments)
        if len(arguments) > 1 or not (self._mesh is None or is_mesh(self._mesh)):
            mesh.named_layout(self._mesh, arguments.get("data_parallel"))  # raises
        self._named = mesh.named_layout(None, arguments.get("data_parallel"))
        self.layout: Layout | None = None
        """The arrangement of ranks, or `None` if unclear. Only a Loader and a resize need it."""
        self.wrapped: set[int] = set()
        """The `id` of each parameter under DDP."""
        self.assumed = False
        """Whether all ranks count as data parallel only because no mesh or group says otherwise."""

    def resolve(
        self, modules: list[Any], tensors: list[Any], wrappers: list[Any], named: Sequence[Layout]
    ) -> Layout | UnclearLayout:
        """Returns which ranks are data parallel, or an `UnclearLayout` error if nothing shows that.

        A layout that the script gave to the State as `data_parallel=`, or to its Loaders (`named`),
        comes first. Otherwise it follows from the meshes and process groups, such as those of the
        modules, tensors and DDP wrappers.
        """
        found: Layout | UnclearLayout = all_data_parallel(rank_and_world_size()[1])
        if self._named and any(each.rows != self._named.rows for each in named):
            raise UsageError(
                "the State and its Loader name different data-parallel ranks: pass mesh= or "
                "data_parallel= to only one of them"
            )
        self.wrapped = {id(each) for wrapper in wrappers for each in wrapper.parameters()}
        self.assumed = False
        if self._named or named:
            found = self._named or named[0]
        elif mesh.is_distributed():
            groups = groups_of(modules, tensors, wrappers)
            groups += dimensions(self._mesh) if self._mesh is not None else ()
            found, self.assumed = mesh.derive(groups), not groups
        self.layout = None if isinstance(found, UnclearLayout) else found
        return found

    def require_replicas(self, parameters: Sequence[Any]) -> None:
        """Raises `UsageError` if ranks that are taken for data parallel hold different models."""
        everyone = range(rank_and_world_size()[1])
        if self.assumed and len(everyone) > 1 and parameters_differ(parameters, everyone):
            raise UsageError(
                "a Loader cannot tell which ranks are data parallel: they hold different "
                f"parameters, and no mesh or wrapper says why. {mesh.REMEDY}"
            )


def parameters_differ(parameters: Sequence[Any], ranks: Sequence[int]) -> bool:
    """Returns whether this rank's parameters differ from those of the next rank in `ranks`.

    It compares a checksum of a sample of them. All of `ranks` must call this.
    """
    some = parameters[:: len(parameters) // _COMPARED + 1]
    return peers.differs_from_next(digest([len(parameters), *some]), ranks)
