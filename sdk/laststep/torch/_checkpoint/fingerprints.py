"""Computes fingerprints of tensors on their own device, to tell whether they have changed.

A tensor's version counter would not do, since it misses a write through `.data`.
"""

from __future__ import annotations

import ctypes
import hashlib
import math
from collections.abc import Sequence

import torch

from laststep.torch._checkpoint.tensors import as_bytes_if_packed

_WORD = 8


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Returns a hash for each tensor that depends on all of its bytes and on their places."""
    queued = [_sums(each) for each in tensors]  # all of them before any wait for a GPU
    found = []
    for sums in (each.cpu() for each in queued):
        found.append(hashlib.sha256(ctypes.string_at(sums.data_ptr(), sums.nbytes)).digest())
    return found


def _sums(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the sums of the rows and columns of a tensor's bytes, as a square of 64-bit words.

    The bytes that the square leaves over follow them. A change goes unseen only if it cancels out
    in every row and every column that it touches. That takes two passes, and no copy.
    """
    data = as_bytes_if_packed(tensor).resolve_conj().resolve_neg().contiguous()
    data = data.view(-1).view(torch.uint8)
    if data.storage_offset() % _WORD:
        data = data.clone()
    # Odd, since an even number of flips of the top bit, which is a float's sign, would cancel out.
    width = math.isqrt(len(data) // _WORD) | 1
    # Two widths, or all permutation matrices that fit the square would have the same sums.
    rows, columns = _as_matrix(data, width), _as_matrix(data, width + 2)
    sums = [each.view(torch.uint8) for each in (rows.sum(1), columns.sum(0))]
    return torch.cat([*sums, data[min(rows.nbytes, columns.nbytes) :]])


def _as_matrix(data: torch.Tensor, width: int) -> torch.Tensor:
    """Returns as many whole rows of `width` words as the bytes in `data` fill."""
    end = len(data) - len(data) % (width * _WORD)
    return data[:end].view(torch.int64).view(-1, width)
