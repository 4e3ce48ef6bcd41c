"""Has DCP plan a save once, so that later saves of the same keys and shapes need no collective."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_saver import save

from laststep.dcp import _share as share
from laststep.dcp._metadata import Receipt, to_contents
from laststep.torch._checkpoint.tensors import Piece

_LARGEST_OWN = 64 << 10
"""Each rank keeps its own copy of a plain tensor of up to this many bytes."""
_CHECKED_TYPES = ("F16", "BF16", "F32", "F64")
_INFINITIES = frozenset({"inf", "-inf"})


class Planner(DefaultSavePlanner):
    """DCP's default planner, which here pickles a number that occurs many times only once."""

    def __init__(self, state_dict: dict[str, Any]) -> None:
        super().__init__()
        self.nested = state_dict
        self.set_up_planner(state_dict)

    def transform_object(self, write_item: WriteItem, object: Any) -> Any:
        """Returns a tensor as it is, and any other value as bytes."""
        if _is_simple(object):
            return io.BytesIO(_pickled(repr(object), object))
        return super().transform_object(write_item, object)


def _is_simple(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_simple, value))
    return value is None or type(value) in (bool, int, float)


@functools.lru_cache(maxsize=1024)
def _pickled(_text: str, value: Any) -> bytes:
    """Returns a value as `torch.save` writes it. Its text tells 1 from 1.0 and from `True`."""
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def is_own(item: WriteItem) -> bool:
    """Returns whether every rank writes its own value of an item.

    DCP takes all but shards to be equal on all ranks. Counters, positions in the data and batch
    norm statistics are not, and are small.
    """
    is_small = (item.tensor_storage_size() or 0) <= _LARGEST_OWN
    return item.type != WriteItemType.SHARD and is_small


class Plan(storage.StorageWriter):
    """What one rank writes of a state dict. All ranks must create it together.

    It learns that as the writer of a `dcp.save` in which nothing is written.
    """

    def __init__(self, state_dict: dict[str, Any], rank: int, world_size: int, group: Any) -> None:
        self._rank, self._world_size = rank, world_size
        self.held: Sequence[WriteItem] = ()
        """All items of this rank's state dict."""
        self.contents: bytes | None = None
        """The content of `dcp.json`, on the rank that writes it."""
        self._written: list[tuple[WriteItem, range | None]] = []
        save(state_dict, storage_writer=self, planner=Planner(state_dict), process_group=group)

    def pieces(self, planner: SavePlanner) -> list[Piece]:
        """Returns this rank's share of the state dict that `planner` has been set up with."""
        found = []
        for item, readers in self._written:
            piece, code = share.piece_of(item, planner, readers)
            # A state dict does not say which tensors are trained, and a mask may be infinite.
            is_checked = code in _CHECKED_TYPES and not is_own(item)
            found.append(replace(piece, allowed=_INFINITIES) if is_checked else piece)
        return [piece for piece in found if piece.box.count]

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        """Returns `False`, since a plan has no location."""
        return False

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Does nothing, since a plan is made once."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since no storage is used."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Notes which items this rank has."""
        self.held = plan.items
        held = share.Held(self._rank, [item.index for item in plan.items])
        return replace(plan, storage_data=held)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Notes who loads each item."""
        return share.with_readers(plans)

    def write_data(
        self, plan: SavePlan, planner: SavePlanner
    ) -> torch.futures.Future[list[storage.WriteResult]]:
        """Notes which items this rank writes, and reports them as written."""
        alone = range(self._rank, self._rank + 1)
        self._written = [(item, alone) for item in self.held if is_own(item)]
        self._written += [(i, plan.storage_data[i.index]) for i in plan.items if not is_own(i)]
        codes = [share.piece_of(item, planner, None)[1] for item in plan.items]
        done: torch.futures.Future[list[storage.WriteResult]] = torch.futures.Future()
        done.set_result(
            [
                storage.WriteResult(item.index, 0, Receipt(self._rank, code, {}))
                for item, code in zip(plan.items, codes, strict=True)
            ]
        )
        return done

    def finish(self, metadata: Metadata, results: list[list[storage.WriteResult]]) -> None:
        """Keeps the content of `dcp.json`."""
        every = (each for of_rank in results for each in of_rank)
        self.contents = to_contents(metadata, every, self._world_size).to_bytes()
