"""Works out which of a checkpoint's files one rank's `State.load` will read. It changes no item.

The plan may name too many files, and never too few: a tensor counts as needed whole unless its item
is certain to load it into a DTensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from laststep._adapters.base import Fetch
from laststep.torch._checkpoint.flat_ranges import flat_shard
from laststep.torch._checkpoint.tensors import is_sharded, local_pieces, references, whole_shape
from laststep.torch._parallel import resize
from laststep.torch._parallel.layout import Layout
from laststep.torch._parallel.ranks import rank_and_world_size
from laststep.torch._state.items import Item
from laststep_common.formats.tensor_files import INDEX, PLAIN, SHARDS, Box, Stored, group, group_of

Read = tuple[dict[str, Any], Box]
"""A saved tensor's reference, and the part of it that is read."""


def plan(
    items: Sequence[Item], layout: Layout | None, rank: int, writers: int, fetch: Fetch
) -> bool:
    """Fetches what `rank` loads of a checkpoint of `writers` ranks, as `Adapter.plan_load` does."""
    first = Stored(fetch([group(rank % writers, INDEX)]), rank % writers)
    if first.index.get("dcp"):  # only its weights are loaded, which `dcp.json` lists
        return False
    source = resize.source_of(rank, rank_and_world_size()[1], layout, first.index)
    if not source.unchanged and any("flat" in each for each in references(first.index)):
        return False  # under FSDP1, an optimizer's counters may be with any rank
    # The check of a resize also reads rank 0's record of which modules have changed.
    indexed = {source.writer, *source.compared, *(() if source.unchanged else (0,))}
    directory = fetch([group(each, INDEX) for each in indexed])
    stored = Stored(directory, source.writer)
    reads = [(stored, list(_loaded(items, stored)))]
    for other in (Stored(directory, each) for each in source.compared):
        reads += [(stored, _compared(stored, other)), (other, _compared(other, stored))]
    groups = {group(source.writer, PLAIN)}
    for each, parts in reads:
        for reference, box in parts:
            if (found := _groups_with(each, reference, box)) is None:
                return False
            groups.update(found)
    directory = fetch(groups)
    return all(_lies_in(groups, Stored(directory, each.rank), parts) for each, parts in reads)


def _loaded(items: Sequence[Item], stored: Stored) -> Iterator[Read]:
    """Yields the part of each saved tensor that a load reads."""
    boxes: dict[int, list[Box]] = {}
    for item in items:
        saved = stored.index["items"].get(item.name, {})
        if saved.get("kind") == item.kind and any("sharded" in each for each in references(saved)):
            for reference, like in item.templates(saved["value"]):
                is_part = is_sharded(like) or flat_shard(like)
                if is_part and whole_shape(like) == reference["shape"]:
                    boxes[id(reference)] = [piece.box for piece in local_pieces("", like)]
    for reference in references(stored.index):
        for box in boxes.get(id(reference), [Box.whole(reference["shape"])]):
            if box.count:
                yield reference, box


def _compared(ours: Stored, theirs: Stored) -> list[Read]:
    """Returns the tensors of `ours` that the check of a resize may compare with another rank's."""
    same = {each["$tensor"]: each for each in references(theirs.index["items"])}
    own = (each for each in references(ours.index["items"]) if same.get(each["$tensor"]) != each)
    return [(each, box) for each in own if (box := Box.whole(each["shape"])).count]


def _is_common(stored: Stored, reference: dict[str, Any]) -> bool:
    """Returns whether all ranks hold all of a tensor, so that every worker fetches its files."""
    if "sharded" not in reference:
        return "rank" not in reference
    if any(axis is not None for axis in reference["sharded"]):
        return False
    return len(stored.holders(reference, Box.whole(reference["shape"])) or ()) == stored.world_size


def _groups_with(stored: Stored, reference: dict[str, Any], box: Box) -> list[str] | None:
    """Returns the groups of files to ask for a part of a tensor, or `None` if that is unknown."""
    if _is_common(stored, reference):
        return []
    if "rank" in reference:
        return [group(reference["rank"], PLAIN)]
    holders = stored.holders(reference, box)
    return None if holders is None else [group(rank, SHARDS) for rank in holders]


def _lies_in(groups: set[str], stored: Stored, reads: Sequence[Read]) -> bool:
    """Returns whether the files' headers confirm that `groups` hold all that is read.

    Other files may be in the folder too, but nobody has verified those.
    """
    paths = {
        extent.path
        for reference, box in reads
        if not _is_common(stored, reference)
        for extent in stored.locate(reference, box)
    }
    return all(group_of(path.relative_to(stored.directory).as_posix()) in groups for path in paths)
