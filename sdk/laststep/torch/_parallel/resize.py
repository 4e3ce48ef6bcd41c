"""Picks the rank of a checkpoint whose state this rank loads, after a change of size or mesh.

A rank loads the state of a rank that held the same part of the model. That is right only if all
ranks that held that part were replicas, so their weights are compared before any is loaded.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from laststep.torch._checkpoint.tensors import references
from laststep.torch._parallel.layout import Layout, all_data_parallel
from laststep_common.formats.tensor_files import DTYPES, Box, Reader, Stored

_BLOCK_ELEMENTS = 4 << 20


@dataclass(frozen=True)
class Source:
    """The saved rank whose files this rank loads, and the saved ranks to compare with it first.

    The saved rank may have another number than this one if the job's size or mesh has changed.
    """

    writer: int
    """The rank, in the attempt that saved, whose files this rank loads."""
    unchanged: bool = False
    """Whether the job has the same number and arrangement of ranks as when it saved."""
    is_new: bool = False
    """Whether this rank has no counterpart in the checkpoint, and so loads no random states."""
    compared: tuple[int, ...] = ()
    """The checkpoint's ranks whose weights this rank checks to be equal to those of `writer`."""
    replicas: int = 1
    """How many ranks of the checkpoint held the same part of the model as `writer`."""


def describe(layout: Layout | None) -> dict[str, Any] | None:
    """Returns which ranks are data and model parallel as JSON data, or `None` if unknown."""
    return {"rows": layout.rows, "names": layout.names} if layout else None


def source_of(
    rank: int, world_size: int, layout: Layout | None, index: Mapping[str, Any]
) -> Source:
    """Picks the rank of a checkpoint whose files `rank` loads, also after a resize.

    `index` is the `state.json` of any saved rank. Data-parallel rank `r` loads from the old
    data-parallel rank `r`, modulo their number, that held the same part of the model. If the model
    is now split differently, all ranks count as data parallel. The result also names the saved
    ranks whose weights this rank checks for equality, so that the new ranks together check all.
    """
    old_size, described = index["world_size"], index.get("layout")
    old = described and Layout(tuple(map(tuple, described["rows"])), tuple(described["names"]))
    if world_size == old_size and (not (old and layout) or old.rows == layout.rows):
        renamed = old and layout and not old.has_parts_of(layout)
        if not renamed:
            return Source(rank, unchanged=True)
    old, new = old or all_data_parallel(old_size), layout or all_data_parallel(world_size)
    same_parts = old.has_parts_of(new)
    if not same_parts:
        old, new = all_data_parallel(old_size), all_data_parallel(world_size)
    part, replica = new.place(rank)
    writers, readers = old.rows[part], len(new.rows[part])
    # Each writer is compared with the next, and each reader makes at least one comparison.
    writer = replica % len(writers)
    others = {*range(replica + readers, len(writers), readers), writer + 1}
    return Source(
        writers[writer],
        is_new=replica >= len(writers) or not same_parts,
        compared=tuple(writers[n % len(writers)] for n in sorted(others) if len(writers) > 1),
        replicas=len(writers),
    )


def unequal_tensors(
    directory: Path, stored: Stored, other_rank: int, wanted: Mapping[str, Sequence[str] | None]
) -> Iterator[str]:
    """Yields the names of the saved tensors that differ between `stored`'s rank and `other_rank`.

    `wanted` maps the name of each item to compare to its `state_dict` keys, or to `None` for all of
    its tensors.
    """
    other = Stored(directory, other_rank)
    for name, keys in wanted.items():
        ours, theirs = (each.index["items"].get(name, {}).get("value") for each in (stored, other))
        if keys is not None and theirs is not None:
            if ours.keys() != theirs.keys():
                yield name
                continue
            ours, theirs = ([each.get(key) for key in keys] for each in (ours, theirs))
        mine, yours = (sorted(references(each), key=_name) for each in (ours, theirs))
        if len(mine) != len(yours):
            yield name
            continue
        for one, another in zip(mine, yours, strict=True):
            if not _equal(stored, one, other, another):
                yield _name(one)


def _name(reference: dict[str, Any]) -> str:
    """Returns the name of a saved tensor, without the suffix `@N` of a DTensor on a sub-mesh."""
    return str(reference["$tensor"]).partition("@")[0]


def _equal(ours: Stored, one: dict[str, Any], theirs: Stored, another: dict[str, Any]) -> bool:
    """Returns whether two saved tensors have the same bytes, reading them block by block."""
    if one == another:  # written once for both
        return True
    if (one["shape"], one["dtype"]) != (another["shape"], another["dtype"]):
        return False
    size = DTYPES[one["dtype"]][1]
    # What the writer itself wrote: over the ranks of its mesh, that is the whole tensor.
    boxes = [extent.box for extent in ours.written(one)] or [Box.whole(one["shape"])]
    with Reader() as first, Reader() as second:
        for box in (
            block for each in boxes if each.count for block in each.blocks(_BLOCK_ELEMENTS)
        ):
            contents = bytearray(box.count * size), bytearray(box.count * size)
            first.read(ours.locate(one, box), box, memoryview(contents[0]))
            second.read(theirs.locate(another, box), box, memoryview(contents[1]))
            if contents[0] != contents[1]:
                return False
    return True
