"""Fingerprints the last checkpoint of a run, so that two runs can be compared."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from laststep_common.formats.files import is_from_trainer, rank_folder
from laststep_common.formats.tensor_files import DTYPES, INDEX, Reader, Stored, is_tensor
from laststep_sidecar.storage.locations import open_repository

_BLOCK_ELEMENTS = 4 << 20


async def fingerprints(path: Path) -> dict[str, object]:
    """Returns a comparable value for each part of the newest checkpoint in `path`.

    The parts are the items of a `laststep.torch.State`, and every other file, as `file NAME`.
    """
    repository = open_repository(str(path))
    commit = (await repository.scan()).choose(None)
    directory = path / commit.name
    files = await repository.listing(commit.name, commit.manifest_checksum)
    has_items = (directory / rank_folder(0) / INDEX).exists()
    folders = tuple(f"{rank_folder(rank)}/" for rank in range(commit.world_size) if has_items)
    rest = {f"file {f.name}": f.checksum for f in files if not f.name.startswith(folders)}
    if is_from_trainer(directory):
        # A pickle of equal content has other bytes after a resume. The probe sees its weights.
        return {name: crc for name, crc in rest.items() if not name.endswith(".ckpt")}
    items: dict[str, list[object]] = {}
    for rank in range(len(folders)):
        stored = Stored(directory, rank)
        for name, saved in stored.index["items"].items():
            # Where a tensor lies does not matter, and its content does.
            content = [_digest(stored, reference) for reference in _references(saved)]
            items.setdefault(name, []).append((json.dumps(saved, sort_keys=True), content))
    return {**rest, **items}


def _references(node: Any) -> Iterator[dict[str, Any]]:
    """Yields the entry of every tensor in a part of a checkpoint's `state.json`."""
    if is_tensor(node):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _references(child)


def _digest(stored: Stored, reference: dict[str, Any]) -> int:
    """Returns the CRC-32 of the part of a tensor that one rank wrote."""
    crc = 0
    with Reader() as reader:
        for extent in stored.written(reference):
            for box in extent.box.blocks(_BLOCK_ELEMENTS):
                data = memoryview(bytearray(box.count * DTYPES[reference["dtype"]][1]))
                reader.read([extent], box, data)
                crc = zlib.crc32(data, crc)
    return crc
