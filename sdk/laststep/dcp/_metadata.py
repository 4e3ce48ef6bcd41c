"""Converts between DCP's `Metadata` and the contents of `dcp.json`."""

from __future__ import annotations

import base64
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import WriteResult

from laststep_common.formats.dcp_files import Contents, Entry
from laststep_common.formats.tensor_files import Box

NO_AXES = Box((), ())
"""The one chunk of a value that is no tensor."""


@dataclass(frozen=True)
class Receipt:
    """What a rank tells the coordinator about a chunk that it has written."""

    rank: int
    code: str | None
    """The chunk's safetensors type, or `None` if it is stored as bytes."""
    checksums: Mapping[str, str]
    """The checksums of the rank's files. All of its receipts share the one mapping."""


def box_of(chunk: ChunkStorageMetadata) -> Box:
    """Returns the part of its tensor that a chunk covers."""
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


def to_contents(metadata: Metadata, results: Iterable[WriteResult], world_size: int) -> Contents:
    """Returns the contents of a checkpoint, from its metadata and all ranks' results."""
    receipts: dict[str, dict[tuple[int, ...], Receipt]] = {}
    files: dict[int, Mapping[str, str]] = {}
    for result in results:
        receipt: Receipt = result.storage_data
        receipts.setdefault(result.index.fqn, {})[tuple(result.index.offset or ())] = receipt
        files[receipt.rank] = receipt.checksums
    entries = {
        key: _entry(each, receipts[key]) for key, each in metadata.state_dict_metadata.items()
    }
    checksums = {name: checksum for each in files.values() for name, checksum in each.items()}
    data = metadata.planner_data
    if data is None or _is_paths(data):
        return Contents(world_size, entries, data, None, checksums)
    pickled = base64.b64encode(pickle.dumps(data)).decode()
    return Contents(world_size, entries, None, pickled, checksums)


def _entry(described: Any, receipts: Mapping[tuple[int, ...], Receipt]) -> Entry:
    first = next(iter(receipts.values()))
    if not isinstance(described, TensorStorageMetadata):
        return Entry({NO_AXES: first.rank})
    boxes = sorted(map(box_of, described.chunks), key=lambda box: box.offsets)
    dtype = str(described.properties.dtype).removeprefix("torch.")
    chunks = {box: receipts[box.offsets].rank for box in boxes}
    return Entry(chunks, tuple(described.size), dtype, first.code)


def _is_paths(data: Any) -> bool:
    """Returns whether a planner's data is the default planner's map of flattened keys."""
    return isinstance(data, dict) and all(
        type(key) is str and type(path) is tuple and all(type(part) in (str, int) for part in path)
        for key, path in data.items()
    )


def to_metadata(contents: Contents) -> Metadata:
    """Returns the metadata that a load planner takes."""
    layouts: dict[int, list[ChunkStorageMetadata]] = {}

    def describe(entry: Entry) -> TensorStorageMetadata | BytesStorageMetadata:
        if entry.shape is None:
            return BytesStorageMetadata()
        if id(entry.chunks) not in layouts:
            layouts[id(entry.chunks)] = [
                ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.shape))
                for box in entry.chunks
            ]
        properties = TensorProperties(dtype=getattr(torch, str(entry.dtype)))
        chunks = list(layouts[id(entry.chunks)])
        return TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)

    data: Any = contents.paths and {key: tuple(path) for key, path in contents.paths.items()}
    if contents.planner_data:
        data = pickle.loads(base64.b64decode(contents.planner_data))
    described = {key: describe(entry) for key, entry in contents.entries.items()}
    return Metadata(described, planner_data=data, storage_meta=StorageMeta())
