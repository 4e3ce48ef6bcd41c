"""Writes a checkpoint's values as a folder that PyTorch Distributed Checkpoint (DCP) loads.

Only `laststep export --dcp` imports this module, since it needs PyTorch. Nothing is unpickled.
"""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_saver import save

from laststep_common.formats.tensor_files import DTYPES, Box, Reader, Stored

_CHUNK_BYTES = 256 << 20


@dataclass(frozen=True)
class Value:
    """One entry of the flattened state dict."""

    path: Sequence[str | int]
    """Its keys in the nested state dict."""
    content: dict[str, Any] | bytes
    """The reference to a stored tensor, or any other value as `torch.save` has written it."""


def write(stored: Stored, values: Mapping[str, Value], folder: Path) -> None:
    """Writes the values into a new folder, with one chunk in memory at a time."""
    # The writer keeps all tensors of a file in memory until it closes that.
    writer = FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            save({}, storage_writer=writer, planner=_Planner(stored, values), no_dist=True)
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


class _Planner(DefaultSavePlanner):
    """Plans a save of values that are read from a checkpoint only when they are written."""

    def __init__(self, stored: Stored, values: Mapping[str, Value]) -> None:
        super().__init__()
        self._stored, self._values = stored, values

    def create_local_plan(self) -> SavePlan:
        items = [item for key, each in self._values.items() for item in _items(key, each.content)]
        paths = {key: tuple(each.path) for key, each in self._values.items()}
        return SavePlan(items, planner_data=paths)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        content, described = self._values[write_item.index.fqn].content, write_item.tensor_data
        if isinstance(content, bytes):
            return io.BytesIO(content)
        assert described
        box = Box(tuple(described.chunk.offsets), tuple(described.chunk.sizes))
        if not box.count:
            return torch.empty(box.shape, dtype=described.properties.dtype)
        data = bytearray(box.count * DTYPES[content["dtype"]][1])
        with Reader() as reader:
            reader.read(self._stored.locate(content, box), box, memoryview(data))
        return torch.frombuffer(data, dtype=described.properties.dtype).view(described.chunk.sizes)


def _items(key: str, content: dict[str, Any] | bytes) -> Iterator[WriteItem]:
    if isinstance(content, bytes):
        yield WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)
        return
    name, size = DTYPES[content["dtype"]]
    properties = TensorProperties(getattr(torch, name))
    whole = Box.whole(shape := torch.Size(content["shape"]))
    for box in whole.blocks(_CHUNK_BYTES // size):
        chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.shape))
        described = TensorWriteData(chunk, properties, shape)
        yield WriteItem(MetadataIndex(key, box.offsets), WriteItemType.SHARD, tensor_data=described)
