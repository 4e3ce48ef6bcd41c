"""Computes which ranks share a batch from the groups that this rank belongs to, with no I/O.

A group is a set of ranks. A mesh repeats each of its groups across the job, so this rank's groups
tell how all ranks are arranged, and no collective is needed.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_DATA_WORDS = {"dp", "ddp", "fsdp", "hsdp", "data", "batch", "replicate", "replica", "shard"}
_MODEL_WORDS = {"tp", "pp", "cp", "sp", "mp", "etp", "tensor", "model", "pipeline", "pipe"}
_MODEL_WORDS |= {"stage", "context", "sequence", "seq", "ulysses", "ring"}
_EXPERT_WORDS = {"ep", "expert", "experts", "efsdp"}


class Role(enum.Enum):
    """Says how the ranks of a group divide a step's samples."""

    DATA = enum.auto()
    """Each rank takes its own samples, as under DDP and FSDP."""
    MODEL = enum.auto()
    """All ranks take the same samples, as with tensor, pipeline and context parallelism."""
    EXPERT = enum.auto()
    """The ranks hold different experts, which does not say whether they take the same samples."""
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Group:
    """A set of ranks that work together, of which this rank is one."""

    name: str
    role: Role
    ranks: tuple[int, ...]
    held: bool = True
    """Whether the group is trusted, because the State's items use it or the script has named it."""


@dataclass(frozen=True)
class Layout:
    """A table of a job's ranks, with a row per part of the model and a column per replica.

    The ranks of one column share a batch. Without model parallelism there is one row.
    """

    rows: tuple[tuple[int, ...], ...]
    names: tuple[str, ...] = ()
    """The model-parallel dimensions with their sizes, where a mesh names them."""

    def place(self, rank: int) -> tuple[int, int]:
        """Returns which part of the model `rank` holds, and its index among data-parallel ranks."""
        return next((n, row.index(rank)) for n, row in enumerate(self.rows) if rank in row)

    def has_parts_of(self, other: Layout) -> bool:
        """Returns whether two layouts split the model in the same way, at any replica count."""
        named_alike = not (self.names and other.names) or self.names == other.names
        return len(self.rows) == len(other.rows) and named_alike


class UnclearLayout(Exception):
    """The error that the job's meshes and process groups do not show which ranks are data parallel.

    Some functions return it instead of raising it, since only a Loader needs the answer.
    """


def all_data_parallel(world_size: int) -> Layout:
    """Returns the layout in which every rank takes samples of its own."""
    return Layout((tuple(range(world_size)),))


def role_of(name: str) -> Role:
    """Returns the kind of parallelism that a mesh dimension's name, such as `tp`, stands for."""
    words = set(re.split(r"[^a-z]+", name.lower()))
    roles = [(Role.DATA, _DATA_WORDS), (Role.MODEL, _MODEL_WORDS)]
    found = [role for role, known in roles if words & known]
    if words & _EXPERT_WORDS and Role.MODEL not in found:
        return Role.EXPERT
    return found[0] if len(found) == 1 else Role.UNKNOWN


def from_data_group(ranks: Sequence[int], world_size: int) -> Layout:
    """Returns the layout of all ranks, given the `ranks` of one data-parallel group.

    The other groups are taken to have the same spacing, as they do in a mesh.
    """
    return Layout(_repeated(ranks, world_size))


def from_groups(groups: Iterable[Group], rank: int, world_size: int) -> Layout:
    """Returns which ranks are data parallel and which split the model, from this rank's groups.

    Ranks that are linked by model-parallel groups form one replica of the model. Raises
    `UnclearLayout` if gradients are averaged across a group that is named as model parallel, if the
    groups of known role do not reach all ranks, or if the replicas differ in size.
    """
    groups = [each for each in groups if len(each.ranks) > 1]
    reduced = _span([g for g in groups if g.role is Role.DATA and g.held], rank, world_size)
    model = [each for each in groups if each.role is Role.MODEL]
    for group in model:
        explained = any(set(group.ranks) <= set(g.ranks) for g in model if g.held)
        if not explained and len(reduced & set(group.ranks)) > 1:
            raise UnclearLayout(
                f"gradients are averaged across the dimension {group.name!r}, which by its name "
                "is not data parallel"
            )
    known = [each for each in groups if each.role in (Role.DATA, Role.MODEL)]
    if len(_span(known, rank, world_size)) < world_size and groups:
        rest = dict.fromkeys(each.name for each in groups if each not in known)
        raise UnclearLayout(
            f"nothing says whether the ranks of {' and '.join(rest)} share a batch"
            if rest
            else f"{' and '.join(dict.fromkeys(g.name for g in known))} cover only some ranks"
        )
    columns = _components(model, world_size)
    if len({len(column) for column in columns}) > 1:
        raise UnclearLayout("the model-parallel groups do not form a grid")
    # The widest stride first, which is the mesh's own order on every rank and at every size.
    model.sort(key=lambda each: (-abs(each.ranks[1] - each.ranks[0]), each.name))
    names = dict.fromkeys(f"{g.name}={len(g.ranks)}" for g in model if g.name.isidentifier())
    return Layout(tuple(zip(*columns, strict=True)), tuple(names))


def _repeated(ranks: Sequence[int], world_size: int) -> tuple[tuple[int, ...], ...]:
    """Divides all ranks into groups with the same spacing as `ranks`, as a mesh dimension does.

    For `(0, 2)` among four ranks, it returns `((0, 2), (1, 3))`. Raises `UnclearLayout` if there is
    no such division.
    """
    offsets = [each - min(ranks) for each in ranks]
    groups, left = [], set(range(world_size))
    for start in range(world_size):
        if start in left:
            groups.append(tuple(start + offset for offset in offsets))
            if not left.issuperset(groups[-1]):
                break
            left.difference_update(groups[-1])
    if left or tuple(ranks) not in groups:
        raise UnclearLayout(f"the group of ranks {list(ranks)} is not a slice of a regular mesh")
    return tuple(groups)


def _components(groups: Iterable[Group], world_size: int) -> list[list[int]]:
    """Divides all ranks into sets whose members are linked, directly or not, through `groups`.

    Each group stands for a whole mesh dimension, so among four ranks `(0, 1)` also links 2 with 3.
    """
    parent = list(range(world_size))

    def root(rank: int) -> int:
        while parent[rank] != rank:
            parent[rank] = parent[parent[rank]]
            rank = parent[rank]
        return rank

    for ranks in {each.ranks for each in groups}:
        for first, *others in _repeated(ranks, world_size):
            for other in others:
                parent[root(other)] = root(first)
    components: dict[int, list[int]] = {}
    for rank in range(world_size):
        components.setdefault(root(rank), []).append(rank)
    return list(components.values())


def _span(groups: Iterable[Group], rank: int, world_size: int) -> set[int]:
    """Returns the ranks that can be reached from `rank` along the mesh dimensions in `groups`."""
    return next(set(each) for each in _components(groups, world_size) if rank in each)
