"""Tells each Loader its data-parallel rank and the number of data-parallel ranks.

They come from the Loader's `mesh=` or `data_parallel=` argument, or else from the State's model.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import distributed

from laststep.errors import UsageError
from laststep.torch._parallel.groups import (
    dimensions,
    groups_of,
    is_mesh,
    is_process_group,
    ranks_of,
)
from laststep.torch._parallel.layout import (
    Group,
    Layout,
    Role,
    UnclearLayout,
    all_data_parallel,
    from_data_group,
    from_groups,
)
from laststep.torch._parallel.ranks import rank_and_world_size

REMEDY = (
    'Name the ranks that take different samples, as in Loader(..., data_parallel=mesh["dp"]). It '
    "takes a mesh or a process group; torch.distributed.group.WORLD stands for all ranks"
)


class _SharedLayout:
    """The process-wide record of which ranks are data parallel, as a State has worked it out.

    Every Loader without `mesh=` or `data_parallel=` reads it, even one that is not in the State.
    """

    def __init__(self) -> None:
        self.layout: Layout | UnclearLayout | None = None
        """The arrangement of ranks that the newest State was given or has derived."""
        self.world: Any = None
        """The default process group at the time when `layout` was set. It is void under another."""
        self.joined = False


_shared = _SharedLayout()


class DataParallel:
    """Tells one Loader its data-parallel rank and the number of data-parallel ranks.

    `mesh` is the job's whole `DeviceMesh`, with named dimensions. `group` is a process group, or a
    mesh, of the ranks that take different samples. With neither, it uses what the State has worked
    out from the model.
    """

    def __init__(self, mesh: Any = None, group: Any = None) -> None:
        self.layout = named_layout(mesh, group)
        """The arrangement of ranks in the Loader's arguments, or `None` to use the State's."""
        self._last_answer: tuple[int, int] | None = None

    def rank_and_size(self) -> tuple[int, int]:
        """Returns this rank's index among the data-parallel ranks, and their number.

        Raises `UsageError` if that is not known, or is not what an earlier call returned.
        """
        rank, world_size = rank_and_world_size()
        layout = self.layout or _shared_layout(world_size)
        if isinstance(layout, UnclearLayout):
            raise UsageError(
                f"a Loader cannot tell which ranks are data parallel: {layout}. {REMEDY}"
            )
        answer = layout.place(rank)[1], len(layout.rows[0])
        if len(layout.rows) > 1 and self._last_answer not in (None, answer):
            raise UsageError(
                f"a Loader was used as one of {self._last_answer[1]} data-parallel ranks before "
                f"the State showed that there are {answer[1]}, so its length was wrong. {REMEDY}"
            )
        self._last_answer = answer
        return answer


def named_layout(mesh: Any, group: Any) -> Layout | None:
    """Returns the arrangement of ranks that `mesh=` or `data_parallel=` names, if either is set."""
    if mesh is not None and group is not None:
        raise TypeError("pass either mesh= or data_parallel=, not both")
    if mesh is not None and not is_mesh(mesh):
        raise TypeError(f"mesh= takes a DeviceMesh, not {type(mesh).__name__}. {REMEDY}")
    if group is not None and not (is_mesh(group) or is_process_group(group)):
        raise TypeError(
            f"data_parallel= takes a mesh or a process group, not {type(group).__name__}. {REMEDY}"
        )
    rank, world_size = rank_and_world_size()
    try:
        if group is not None:
            return from_data_group(ranks_of(group), world_size)
        return None if mesh is None else from_groups(dimensions(mesh), rank, world_size)
    except UnclearLayout as error:
        raise UsageError(f"cannot tell which ranks are data parallel: {error}. {REMEDY}") from None


def derive(groups: Iterable[Group]) -> Layout | UnclearLayout:
    """Works out from this rank's groups which ranks are data parallel, and returns that layout.

    If the groups do not show it, the `UnclearLayout` error is returned and not raised.
    """
    try:
        return from_groups(groups, *rank_and_world_size())
    except UnclearLayout as error:
        return error


def share(layout: Layout | UnclearLayout, *, joined: bool) -> None:
    """Publishes which ranks are data parallel to all Loaders without `mesh=` or `data_parallel=`.

    `joined` says whether the calling State has been passed to `laststep.join`. Such a State takes
    priority over one that has not.
    """
    if joined or not _shared.joined or _shared.world is not _world():
        _shared.layout, _shared.world, _shared.joined = layout, _world(), joined


def is_distributed() -> bool:
    """Returns whether the process has a default process group."""
    return distributed.is_available() and distributed.is_initialized()


def _world() -> Any:
    """Returns the default process group, or `None` if there is none."""
    return distributed.group.WORLD if is_distributed() else None


def _shared_layout(world_size: int) -> Layout | UnclearLayout:
    """Returns which ranks are data parallel, for a Loader without `mesh=` or `data_parallel=`.

    That is the layout that a State has published. If there is none, it follows from the dimension
    names of any `DeviceMesh` in the process, and by default all ranks are data parallel.
    """
    if not is_distributed():
        return all_data_parallel(world_size)
    if _shared.layout is not None and _shared.world is _world():
        return _shared.layout
    # No State yet, or a script that has none. Only meshes with telling names are evidence then.
    named = [each for each in groups_of([], [], []) if each.role is not Role.UNKNOWN]
    if any(each.role is Role.MODEL and len(each.ranks) > 1 for each in named):
        return derive(named)
    return all_data_parallel(world_size)
