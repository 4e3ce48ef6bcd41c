"""Which rank writes which part of a tensor, and how tensors are read back."""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import functools
import sys
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from laststep_common.formats.tensor_files import DTYPES, Box, Extent, Reader, Stored

CODES = {getattr(torch, name): code for code, (name, _) in DTYPES.items()}
TYPES = {code: dtype for dtype, code in CODES.items()}
_READERS = 4
_READ_BYTES = 32 << 20


class Scope(enum.Enum):
    OWN = enum.auto()
    """May differ between ranks, so each writes its own."""
    REPLICATED = enum.auto()
    """Equal on all ranks, which share the work of writing it once."""
    FIRST = enum.auto()
    """Rank 0's is the one that counts."""


Scopes = Mapping[int, Scope]
"""The scope of each tensor, by its `id`. A tensor that is not listed is the rank's own."""


@dataclass(frozen=True)
class Piece:
    """`data` is the part `box` of the tensor called `name`."""

    name: str
    box: Box
    data: torch.Tensor
    private: bool = False
    """No other rank reads it back, unless the job changes its shape."""
    allowed: frozenset[str] | None = None
    """Which of `nan`, `inf` and `-inf` it may hold. `None` if it is not to be checked."""

    def part(self, box: Box) -> Piece:
        if box == self.box:
            return self
        starts = [a - b for a, b in zip(box.offsets, self.box.offsets, strict=True)]
        slices = tuple(slice(a, a + n) for a, n in zip(starts, box.shape, strict=True))
        return dataclasses.replace(self, box=box, data=self.data[slices])


def cut(pieces: Sequence[Piece], parts: int) -> list[list[Piece]]:
    """Runs of about equal size. A piece that lies across a boundary is cut between its rows."""
    runs: list[list[Piece]] = [[] for _ in range(parts)]
    share = -(-sum(piece.data.nbytes for piece in pieces) // parts)
    position = 0
    for piece in pieces:
        rows = piece.box.shape[0] if piece.box.shape else 1
        row_bytes = piece.data.nbytes // rows
        row = 0
        while row < rows:
            run = position // share
            count = min(rows - row, -(-((run + 1) * share - position) // row_bytes))
            runs[run].append(
                piece if count == rows else piece.part(piece.box.narrow(0, row, count))
            )
            row += count
            position += count * row_bytes
    return runs


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether its memory holds exactly the bytes that a file does."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def local_piece(name: str, tensor: Any) -> Piece:
    """The part of a tensor that is in this process."""
    if not is_sharded(tensor):
        return Piece(name, Box.whole(tensor.shape), tensor.detach())
    if any(placement.is_partial() for placement in tensor.placements):
        raise TypeError(f"{name} is a DTensor with a pending reduction: redistribute it first")
    data = tensor._local_tensor.detach()
    offsets = _shard_offsets(tensor.shape, tensor.device_mesh, tuple(tensor.placements))
    return Piece(name, Box(offsets, tuple(data.shape)), data)


@functools.lru_cache(maxsize=4096)
def _shard_offsets(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def _split_axes(tensor: Any) -> list[int | None]:
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def _identity(data: torch.Tensor) -> tuple[Any, ...]:
    view = (data.shape, data.stride(), data.dtype, data.is_conj(), data.is_neg())
    return (data.device, data.data_ptr(), *view)


def address_of(tensor: Any) -> tuple[Any, ...]:
    """Return a key that is equal for tensors over the same memory."""
    local = tensor._local_tensor if is_sharded(tensor) else tensor
    if local.layout != torch.strided or local.is_nested or torch.nn.parameter.is_lazy(local):
        return (id(tensor),)
    return _address(local)


def _address(data: torch.Tensor) -> tuple[Any, ...]:
    return data.data_ptr(), data.shape, data.dtype


class Collector:
    """Turns tensors into references, and keeps what this rank must write of them."""

    def __init__(
        self, rank: int, world_size: int, watched: Mapping[Any, frozenset[str]] | None = None
    ) -> None:
        self._watched = watched or {}
        """The `Piece.allowed` of each tensor that has to be finite, by its `address_of`."""
        self.rank = rank
        self.world_size = world_size
        self.resizable = True
        self._mine: list[Piece] = []
        self._replicated: list[Piece] = []
        self._names: set[str] = {"__metadata__"}
        # Holds each tensor, so that no later one can be given its address.
        self._seen: dict[tuple[Any, ...], tuple[dict[str, Any], torch.Tensor]] = {}
        self._addresses: dict[tuple[Any, ...], bool] = {}
        self.adding_weights = False
        """What is added now belongs to a module or an optimizer, which updates it in place."""

    def holds(self, tensor: Any) -> bool:
        """Return whether this very tensor, or one with the same memory, has been added."""
        return address_of(tensor) in self._addresses

    def holds_as_weight(self, tensor: Any) -> bool:
        """Return whether it has been added as a tensor of a module or an optimizer."""
        return bool(tensor.numel()) and self._addresses.get(address_of(tensor), False)

    def add(self, name: str, tensor: Any, scope: Scope) -> dict[str, Any]:
        while name in self._names:
            name += "'"
        sharded = is_sharded(tensor)
        if sharded and tensor.device_mesh.size() != self.world_size:
            # Another mesh, such as a pipeline stage, may use this name for other numbers.
            name += f"@{int(tensor.device_mesh.mesh.min())}"
            self.resizable = False
        _require_storable(name, tensor._local_tensor if sharded else tensor)
        piece = local_piece(name, tensor)
        # A shard may be empty on some ranks only, so its address cannot show that it is tied.
        key = (id(tensor),) if sharded else _identity(piece.data)
        if key in self._seen:
            return self._seen[key][0]
        reference: dict[str, Any] = {
            "$tensor": name,
            "dtype": CODES[tensor.dtype],
            "shape": list(tensor.shape),
            "device": piece.data.device.type,
        }
        destination: list[Piece] | None = self._mine
        if sharded:
            reference["sharded"] = _split_axes(tensor)
            destination = self._mine if _writes_shard(name, tensor) else None
        elif scope is Scope.REPLICATED:
            destination = self._replicated
        else:
            reference["rank"] = self.rank if scope is Scope.OWN else 0
            destination = self._mine if reference["rank"] == self.rank else None
        if destination is not None and piece.box.count:
            shared = (
                any(each.is_replicate() for each in tensor.placements)
                if sharded
                else scope is not Scope.OWN
            )
            allowed = self._watched.get(_address(piece.data))
            destination.append(Piece(name, piece.box, piece.data, not shared, allowed))
        self._names.add(name)
        self._addresses.setdefault(_address(piece.data), self.adding_weights)
        self._seen[key] = (reference, tensor)
        return reference

    def share(self) -> list[Piece]:
        # Sorted, since ranks need not have built their dictionaries in one order.
        replicated = sorted(self._replicated, key=lambda piece: piece.name)
        return cut(replicated, self.world_size)[self.rank] + self._mine


def _require_storable(name: str, data: torch.Tensor) -> None:
    if data.is_meta or torch.nn.parameter.is_lazy(data):
        raise TypeError(f"{name} has no data yet: materialize it before building the State")
    if data.dtype not in CODES:
        raise TypeError(f"{name} has type {data.dtype}, which safetensors files cannot hold")
    if data.layout != torch.strided or data.is_nested or (data.numel() and not data.data_ptr()):
        raise TypeError(
            f"{name} is a {type(data).__name__} with no plain array behind it: "
            "pass an object whose state_dict() gives ordinary tensors"
        )


def _writes_shard(name: str, tensor: Any) -> bool:
    """Of the ranks that hold one shard, the name picks the one that writes it."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    pick = zlib.crc32(name.encode())
    return coordinate is not None and all(
        coordinate[axis] == pick % mesh.size(axis)
        for axis, placement in enumerate(tensor.placements)
        if placement.is_replicate()
    )


class Restorer:
    """Gives a tensor for each reference at once, and fills them all in `read`."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._wanted: list[tuple[dict[str, Any], Piece]] = []
        self._claims: dict[Any, tuple[Any, Any]] = {}
        self._arrays: dict[int, list[Any]] = {}
        self._layouts: dict[str, Any] = {}
        self._filled: set[tuple[Any, ...]] = set()

    def claim(self, target: Any, node: Any) -> bool:
        """Whether `node` may be restored into `target` itself.

        Two entries that are one object now, and differed when saved, cannot both go in place.
        """
        plain = isinstance(target, torch.Tensor) and not is_sharded(target)
        key = _identity(target) if plain else id(target)
        return bool(self._claims.setdefault(key, (node, target))[0] == node)

    def claim_array(self, array: Any) -> bool:
        """Whether nothing has been restored into the memory of this NumPy array."""
        import numpy

        owner = array
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        if isinstance(owner, torch.Tensor) and any(
            target.untyped_storage().data_ptr() == owner.untyped_storage().data_ptr()
            for _, target in self._claims.values()
            if isinstance(target, torch.Tensor) and target.is_cpu and not is_sharded(target)
        ):
            return False
        views = self._arrays.setdefault(id(owner), [])
        if any(numpy.shares_memory(array, view) for view in views):
            return False
        views.append(array)
        return True

    def tensor(self, reference: dict[str, Any], like: Any, in_place: bool) -> torch.Tensor:
        if is_sharded(like):
            self._layouts[repr((list(like.shape), _split_axes(like)))] = like
        elif like is None and "sharded" in reference:
            # Not created yet, as in a wrapped optimizer: shard it like a parameter that matches.
            like = self._layouts.get(repr((reference["shape"], reference["sharded"])))
            in_place = False
        keep = in_place and fits(reference, like) and self.claim(like, reference)
        target: torch.Tensor = like if keep else _allocate(reference, like)
        piece = local_piece(reference["$tensor"], target)
        # Several items may hold one tensor. `claim` keeps it alive, so its address stays its own.
        if (key := (piece.name, *_identity(piece.data))) not in self._filled:
            self._wanted.append((reference, piece))
        if keep:
            self._filled.add(key)
        return target

    def read(self) -> None:
        wanted = {_identity(piece.data): (ref, piece) for ref, piece in self._wanted}.values()
        self._wanted = []
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        blocks = [
            (self._stored.locate(reference, box), piece.part(box))
            for reference, piece in wanted
            if piece.box.count
            for box in piece.box.blocks(_READ_BYTES // piece.data.itemsize)
        ]
        # Each thread gets a stretch of the files to read from front to back.
        blocks.sort(key=lambda block: (str(block[0][0].path), block[0][0].start))
        total = sum(piece.data.nbytes for _, piece in blocks)
        stretches: list[list[tuple[list[Extent], Piece]]] = [[] for _ in range(_READERS)]
        position = 0
        for block in blocks:
            stretches[position * _READERS // total].append(block)
            position += block[1].data.nbytes
        with ThreadPoolExecutor(_READERS, "laststep-read") as pool:
            list(pool.map(_fill, filter(None, stretches)))


def _fill(blocks: list[tuple[list[Extent], Piece]]) -> None:
    with Reader() as reader:
        for extents, piece in blocks:
            flat = data = piece.data
            if not is_flat(data):
                flat = torch.empty(data.shape, dtype=data.dtype, device="cpu")
            memory = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
            reader.read(extents, piece.box, memoryview(memory).cast("B"))
            if flat is not data:
                # An expanded tensor repeats one element along an axis, and refuses a plain copy.
                once = tuple(slice(None if stride else 1) for stride in data.stride())
                data[once].copy_(flat[once])


def fits(reference: dict[str, Any], tensor: Any) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))
        and list(tensor.shape) == reference["shape"]
        and tensor.dtype == TYPES[reference["dtype"]]
    )


def _allocate(reference: dict[str, Any], like: Any) -> torch.Tensor:
    """An empty tensor for the reference, on the device or the mesh of `like` if it has one."""
    shape, dtype = reference["shape"], TYPES[reference["dtype"]]
    if is_sharded(like) and list(like.shape) == shape:
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    if is_sharded(like) and "sharded" in reference:
        from torch.distributed import tensor as sharding

        placements = [
            sharding.Replicate() if axis is None else sharding.Shard(axis)
            for axis in reference["sharded"]
        ]
        mesh = like.device_mesh
        return sharding.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)
    device = torch.device("cpu")
    if isinstance(like, torch.Tensor) and like.device.type == reference["device"]:
        if type(like) is torch.nn.Parameter and list(like.shape) == shape and not like.is_sparse:
            # Keeps the memory format, on which fused and foreach optimizers depend.
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
        device = like.device
    elif reference["device"] == "cuda" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return torch.empty(shape, dtype=dtype, device=device)
