"""Replaces a State's tensors by references for a save, and decides which rank writes each part."""

from __future__ import annotations

import enum
import functools
import itertools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from laststep.torch._checkpoint.flat_ranges import FlatShard, flat_shard
from laststep.torch._checkpoint.tensors import (
    CODES,
    Piece,
    address_of,
    covering_range,
    is_sharded,
    is_unaliased,
    local_address,
    local_piece,
    local_pieces,
    sharding_of,
    split_axes,
    split_evenly,
    view_key,
)
from laststep.torch._checkpoint.wrappers import local_data
from laststep_common.formats import shard_index
from laststep_common.formats.tensor_files import PAIRS


class Scope(enum.Enum):
    """Whether ranks hold the same copy of a non-DTensor tensor, and so which of them writes it."""

    OWN = enum.auto()
    """The tensor may differ between ranks, so each rank writes its own."""
    REPLICATED = enum.auto()
    """The tensor is equal on all ranks, which share the work of writing it once."""
    FIRST = enum.auto()
    """Rank 0 writes the tensor, and all ranks load that copy."""


Scopes = Mapping[int, Scope]
"""The scope of each tensor, by its `id`. A tensor that is not listed is the rank's own."""


class Collector:
    """Gathers the tensors of one save, and works out which parts of them this rank writes.

    For each tensor it hands back a small JSON object, which stands for the tensor in `state.json`.
    """

    def __init__(
        self,
        rank: int,
        world_size: int,
        watched: Mapping[Any, frozenset[str]] | None = None,
        leaving: frozenset[int] = frozenset(),
        keep_frozen: bool = False,
    ) -> None:
        self._keep_frozen = keep_frozen or not leaving
        """Whether ranks write their usual frozen pieces, which costs little, even when leaving."""
        self._leaving = leaving
        """The ranks that are about to go, and so write nothing that another rank holds too."""
        self._watched = watched or {}
        """The non-finite values allowed in each tensor that is checked, by its `address_of`."""
        self.rank = rank
        self.world_size = world_size
        self.resizable = True
        """Whether everything added so far could be loaded by any number of ranks."""
        self._mine: list[Piece] = []
        self._replicated: list[Piece] = []
        self._shardings: dict[tuple[Any, tuple[Any, ...]], list[str]] = {}
        """The names of the DTensors, by their mesh and placements."""
        self._flat_shardings: dict[shard_index.Sharding, list[str]] = {}
        """The names of the tensors that FSDP1 has sharded, by how it splits them."""
        self.in_place_only: list[str] = []
        """The paths of the wrapper subclasses that a load can fill, but cannot build."""
        self._names: set[str] = {"__metadata__"}
        # Holds each tensor, so that no later one can be given its address.
        self._seen: dict[tuple[Any, ...], tuple[dict[str, Any], torch.Tensor]] = {}
        self._addresses: dict[tuple[Any, ...], bool] = {}
        self.adding_weights = False
        """Whether the tensors now being added belong to a module or an optimizer."""
        self.adding_frozen = False
        """Whether they are weights that the script built frozen. All ranks must agree on that."""

    def branch(self) -> Collector:
        """Returns a collector that knows this one's tensors, and gathers only further ones."""
        twin = Collector(self.rank, self.world_size, self._watched)
        twin._names, twin._seen = set(self._names), dict(self._seen)
        twin._addresses = dict(self._addresses)
        return twin

    def holds(self, tensor: Any) -> bool:
        """Returns whether this tensor, or one over the same memory, is already part of the save."""
        return address_of(tensor) in self._addresses

    def holds_as_weight(self, tensor: Any) -> bool:
        """Returns whether a tensor is already in the save as part of a module or an optimizer."""
        return bool(tensor.numel()) and self._addresses.get(address_of(tensor), False)

    def add(self, name: str, tensor: Any, scope: Scope) -> dict[str, Any]:
        """Adds a tensor to the save, and returns its JSON placeholder for `state.json`.

        Tied tensors are written once. Whether this rank writes the data follows from a DTensor's
        placements, or from `scope` for any other tensor, so no communication is needed. Raises
        `TypeError` for a tensor that a safetensors file cannot hold.
        """
        while name in self._names:
            name += "'"
        if shard := flat_shard(tensor):
            return self._add_flat(name, tensor, shard)
        sharded = is_sharded(tensor)
        if sharded and tensor.device_mesh.size() != self.world_size:
            # Another mesh, such as a pipeline stage, may use this name for other numbers.
            name += f"@{int(tensor.device_mesh.mesh.min())}"
            self.resizable = False
        local = local_data(tensor)
        _require_storable(name, local)
        unaliased = is_unaliased(local)  # before the piece adds a view of it
        piece = local_piece(name, tensor)
        # A shard may be empty on some ranks only, so its address cannot show that it is tied.
        key = (id(tensor),) if sharded else view_key(piece.data)
        if key in self._seen:
            return self._seen[key][0]
        reference: dict[str, Any] = {
            "$tensor": name,
            "dtype": CODES[tensor.dtype],
            "shape": list(tensor.shape),
            "device": piece.data.device.type,
        }
        frozen, leaving = self._frozen_and_leaving()
        destination: list[Piece] | None = self._mine
        if sharded:
            reference["sharded"] = split_axes(tensor)
            self._shardings.setdefault((tensor.device_mesh, tuple(tensor.placements)), []).append(
                name
            )
            destination = self._mine if _writes_shard(name, tensor, leaving) else None
        elif scope is Scope.REPLICATED:
            destination = self._replicated
        else:
            reference["rank"] = self.rank if scope is Scope.OWN else 0
            destination = self._mine if reference["rank"] == self.rank else None
        if destination is not None and piece.box.count:
            readers = range(self.rank, self.rank + 1) if scope is Scope.OWN else None
            if sharded:
                readers = _replicas(tensor.device_mesh, tuple(tensor.placements))
            allowed = self._watched.get(local_address(piece.data))
            unaliased &= allowed is not None or isinstance(tensor, torch.nn.Parameter)
            destination.append(
                Piece(name, piece.box, piece.data, readers, allowed, unaliased, sharded, frozen)
            )
        self._names.add(name)
        self._addresses.setdefault(local_address(piece.data), self.adding_weights)
        self._seen[key] = (reference, tensor)
        return reference

    def _add_flat(self, name: str, tensor: Any, shard: FlatShard) -> dict[str, Any]:
        """Does what `add` does, for this rank's range of a tensor that FSDP1 has sharded."""
        if (key := (id(tensor),)) in self._seen:
            return self._seen[key][0]
        part = shard.range
        if len(part.sharding.ranks) != self.world_size:
            name += f"@{min(part.sharding.ranks)}"
            self.resizable = False
        _require_storable(name, tensor)
        reference = {
            "$tensor": name,
            "dtype": CODES[tensor.dtype],
            "shape": list(part.shape),
            "device": tensor.device.type,
            "sharded": [0],
            "flat": {"offset": part.offset, "total": part.total, "strides": list(part.strides)},
        }
        self._flat_shardings.setdefault(part.sharding, []).append(name)
        pick, (frozen, leaving) = zlib.crc32(name.encode()), self._frozen_and_leaving()
        if (writer := part.replicas[pick % len(part.replicas)]) in leaving:
            staying = _staying(part.replicas, leaving)
            writer = staying[pick % len(staying)]
        if writer == self.rank:
            readers, allowed = covering_range(part.replicas), self._watched.get(address_of(tensor))
            self._mine += [
                replace(piece, readers=readers, allowed=allowed, sharded=True, frozen=frozen)
                for piece in local_pieces(name, tensor)
            ]
        self._names.add(name)
        self._addresses.setdefault(address_of(tensor), self.adding_weights)
        self._seen[key] = (reference, tensor)
        return reference

    def _frozen_and_leaving(self) -> tuple[bool, frozenset[int]]:
        """Returns whether the tensor being added is frozen, and which ranks need not write it."""
        frozen = self.adding_frozen and self._keep_frozen
        return frozen, frozenset() if frozen else self._leaving

    def shard_index(self) -> list[dict[str, Any]]:
        """Returns the index of which ranks hold each part of the DTensors, for `state.json`."""
        shardings = [(sharding_of(*key), names) for key, names in self._shardings.items()]
        return shard_index.describe([*shardings, *self._flat_shardings.items()])

    def share(self) -> list[Piece]:
        """Returns what this rank writes: its part of the replicated tensors, and its own ones."""
        # Sorted, since ranks need not have built their dictionaries in one order.
        replicated = sorted(self._replicated, key=lambda piece: piece.name)
        writers = _staying(range(self.world_size), self._leaving)
        usual = []
        if len(writers) < self.world_size:  # another cut of frozen weights would need new files
            usual = [p for p in split_evenly(replicated, self.world_size)[self.rank] if p.frozen]
            replicated = [piece for piece in replicated if not piece.frozen]
        if self.rank not in writers:
            return usual + self._mine
        return usual + split_evenly(replicated, len(writers))[writers.index(self.rank)] + self._mine


def _require_storable(name: str, data: torch.Tensor) -> None:
    """Raises `TypeError` unless a safetensors file can hold the tensor."""
    if data.is_meta or torch.nn.parameter.is_lazy(data):
        raise TypeError(f"{name} has no data yet: materialize it before building the State")
    if data.dtype not in CODES or (CODES[data.dtype] == PAIRS and not data.dim()):
        raise TypeError(
            f"{name} has type {data.dtype}, which safetensors files cannot hold: pass an object "
            "whose state_dict() and load_state_dict() convert it"
        )
    if data.layout != torch.strided or data.is_nested or (data.numel() and not data.data_ptr()):
        raise TypeError(
            f"{name} is a {type(data).__name__} with neither a plain array nor "
            "__tensor_flatten__: pass an object whose state_dict() gives ordinary tensors"
        )


def _staying(ranks: Sequence[int], leaving: frozenset[int]) -> list[int]:
    """Returns those of `ranks` that are not leaving, or all of them if all are."""
    return [rank for rank in ranks if rank not in leaving] or list(ranks)


def _writes_shard(name: str, tensor: Any, leaving: frozenset[int]) -> bool:
    """Returns whether this rank writes its shard of a DTensor.

    Where several ranks hold the same shard, a hash of the tensor's name picks the writer, from
    among those that stay if its first choice is leaving.
    """
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return False
    pick = zlib.crc32(name.encode())
    axes = tuple(axis for axis, each in enumerate(tensor.placements) if each.is_replicate())
    first = tuple(pick % mesh.size(n) if n in axes else at for n, at in enumerate(coordinate))
    if not (leaving and axes):
        return first == tuple(coordinate)
    holders = _holders(mesh, axes)
    writer = holders[first]
    if writer in leaving:
        staying = _staying(list(holders.values()), leaving)
        writer = staying[pick % len(staying)]
    return writer == holders[tuple(coordinate)]


@functools.lru_cache(maxsize=256)
def _replicas(mesh: Any, placements: tuple[Any, ...]) -> range:
    """Returns a range with the ranks that hold the same shard of a DTensor as this one."""
    axes = tuple(axis for axis, each in enumerate(placements) if each.is_replicate())
    return covering_range(_holders(mesh, axes).values())


@functools.lru_cache(maxsize=64)
def _holders(mesh: Any, axes: tuple[int, ...]) -> dict[tuple[int, ...], int]:
    """Returns the ranks that hold the same shard as this one, by their coordinates in the mesh.

    `axes` are the mesh dimensions along which the shard is replicated.
    """
    own, ranks = mesh.get_coordinate(), mesh.mesh
    spans = [range(mesh.size(axis)) if axis in axes else [at] for axis, at in enumerate(own)]
    return {point: int(ranks[point]) for point in itertools.product(*spans)}
