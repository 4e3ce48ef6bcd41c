"""Keeps the values that pieces of replicated tensors had at a boundary.

Trained tensors are copied. A frozen parameter is not, since it may be most of the model. Its
checksum is taken once instead, and a rescue that finds another one is given up.
"""

from __future__ import annotations

import zlib
from collections.abc import Container, Mapping
from dataclasses import dataclass

import torch

from laststep._rescue.copier import NoRescue
from laststep.torch._checkpoint.staging import HEADROOM
from laststep.torch._checkpoint.tensors import Piece
from laststep.torch._rescue import devices
from laststep.torch._rescue.pieces import Key, to_bytes
from laststep_common import host_memory

_CHECKSUM_BYTES = 8 << 20


@dataclass(frozen=True)
class _Frozen:
    """A piece of a frozen parameter, with the checksum of the values that it is to keep."""

    piece: Piece
    checksum: int

    def is_intact(self) -> bool:
        """Reads the piece, and returns whether it still has those values."""
        return _checksum(self.piece) == self.checksum


@dataclass(frozen=True)
class Copies:
    """The values of some pieces at one boundary."""

    keys: list[Key]
    tensors: list[torch.Tensor]
    frozen: Mapping[Key, _Frozen]

    def by_key(self) -> dict[Key, torch.Tensor]:
        """Returns each piece's values. Call `require_intact` after reading them."""
        live = {key: each.piece.data for key, each in self.frozen.items()}
        return live | dict(zip(self.keys, self.tensors, strict=True))

    def require_intact(self, keys: Container[Key]) -> None:
        """Raises `ValueError` if one of these pieces was not copied, and has changed."""
        for key, each in self.frozen.items():
            if key in keys and not each.is_intact():
                raise ValueError(f"the script has changed the frozen parameter {key[0]}")


class CopyPlan:
    """Knows which pieces to copy at each boundary, and which have been seen to stay as they are."""

    def __init__(self) -> None:
        self._pieces: Mapping[Key, Piece] = {}
        self._frozen: dict[Key, _Frozen] = {}
        self._fresh: list[Key] = []
        """The frozen pieces whose checksums have been taken at this boundary."""
        self._unconfirmed: list[Key] = []
        """The frozen pieces whose checksums have yet to be compared after a step."""
        self._changing: set[str] = set()
        """The names of the frozen parameters that the script changes, as in a moving average."""
        self._arrange()

    def use(self, pieces: Mapping[Key, Piece], frozen_names: Container[str]) -> None:
        """Makes `pieces` those whose values are kept from now on."""
        self._find_changing()
        known, self._frozen, self._pieces = self._frozen, {}, pieces
        for key, piece in pieces.items():
            if piece.name not in frozen_names or piece.name in self._changing:
                continue
            if (old := known.get(key)) is None:
                self._frozen[key] = _Frozen(piece, _checksum(piece))
            elif old.piece.data.data_ptr() == piece.data.data_ptr():
                self._frozen[key] = old
            else:
                self._changing.add(piece.name)
        self._arrange()
        self._fresh = [key for key in self._frozen if key not in known]

    def _arrange(self) -> None:
        """Derives the lists that each boundary goes through."""
        self._keys = [key for key in self._pieces if key not in self._frozen]
        self._sources = [self._pieces[key].data for key in self._keys]
        self._versions = [each.piece.data._version for each in self._frozen.values()]

    def copy(self, reused: Copies | None) -> Copies:
        """Copies the pieces, into the memory of `reused` if that fits. Raises `NoRescue`."""
        self._find_changing()
        if (reused and reused.keys is self._keys) or (
            reused and _layout(reused.tensors) == _layout(self._sources)
        ):
            tensors = reused.tensors
        else:
            tensors = _allocate(self._sources)
        if tensors:
            torch._foreach_copy_(tensors, self._sources)
        return Copies(self._keys, tensors, self._frozen)

    def _find_changing(self) -> None:
        """Has the frozen parameters copied from now on that the script has been seen to change."""
        # A write through `.data` raises no version, so the values are compared after one step.
        suspects, self._unconfirmed, self._fresh = self._unconfirmed, self._fresh, []
        if [each.piece.data._version for each in self._frozen.values()] != self._versions:
            suspects = list(self._frozen)
        elif not suspects:
            return
        changed = [key for key in suspects if (f := self._frozen.get(key)) and not f.is_intact()]
        self._changing.update(name for name, _ in changed)
        self._frozen = {k: each for k, each in self._frozen.items() if k[0] not in self._changing}
        self._arrange()


def _layout(tensors: list[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype, torch.device]]:
    return [(each.shape, each.dtype, each.device) for each in tensors]


def _allocate(sources: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns a new tensor for each of `sources`. Raises `NoRescue` if memory is short."""
    on_host = sum(each.nbytes for each in sources if each.is_cpu)
    if (on_host and not host_memory.has_room(on_host, HEADROOM)) or not devices.has_room(sources):
        size = sum(each.nbytes for each in sources) >> 20
        raise NoRescue(f"there is no memory for two copies of {size} MiB in each rank")
    return [torch.empty_like(each, memory_format=torch.contiguous_format) for each in sources]


def _checksum(piece: Piece) -> int:
    checksum = 0
    for box in piece.box.blocks(_CHECKSUM_BYTES // piece.data.itemsize):
        checksum = zlib.crc32(to_bytes(piece.part(box).data), checksum)
    return checksum
