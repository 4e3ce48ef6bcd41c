"""Copies a rank's tensor pieces into host memory, so that training can go on during the write."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from laststep.torch._checkpoint.buffers import Buffer
from laststep.torch._checkpoint.file_plan import TensorFile
from laststep.torch._checkpoint.tensors import Piece

Target = tuple[TensorFile, Buffer, int]
"""A file, with the buffer that receives its tensors and the byte offset at which they start."""


def take(targets: Iterable[Target]) -> list[Piece]:
    """Copies each file's pieces into its buffer, and returns the copies of those on the host."""
    copies, pieces = [], []
    for file, buffer, start in targets:
        position = start
        for piece in file.pieces:
            buffer.put(position, piece.data)
            end = position + piece.data.nbytes
            if piece.allowed is not None and piece.data.is_cpu:
                copies.append(
                    replace(piece, data=buffer.bytes[position:end].view(piece.data.dtype))
                )
            position = end
        pieces += file.pieces
    synchronize(pieces)
    return copies


def synchronize(pieces: Sequence[Piece]) -> None:
    """Waits for every CUDA device that holds one of the pieces."""
    for device in {piece.data.device for piece in pieces if piece.data.is_cuda}:
        torch.cuda.synchronize(device)
