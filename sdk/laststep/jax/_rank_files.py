"""Writes and reads a rank's folder in a JAX checkpoint.

The folder has an index, which is a JSON file that describes every leaf of the pytree, and a file
with the array data that Orbax does not hold.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep_common.formats.files import rank_folder

FORMAT, VERSION = "laststep.jax", 1
INDEX, DATA = "index.json", "arrays.bin"
MANAGED_INDEX = "managed.json"
"""The file name of a `ManagedState`'s JSON index, which differs so that `State` refuses it."""

Entry = dict[str, Any]
"""The description of one pytree leaf in a rank's JSON index, such as its dtype and shape."""
Region = tuple[slice, ...]
"""A block of an array, as one slice for each axis."""


class Writer:
    """Collects one rank's files of a JAX checkpoint in memory, for another thread to write.

    The files are a JSON index, which describes each leaf of the pytree, and the array data that
    Orbax does not save.
    """

    def __init__(self, index_name: str) -> None:
        self.entries: dict[str, Entry] = {}
        self.header: dict[str, Any] = {}
        """The fields of the rank's JSON index other than its entries for the leaves."""
        self._index_name = index_name
        self._parts: list[NDArray[Any]] = []
        self._size = 0

    def add_part(self, name: str, region: Region, data: Any) -> None:
        """Adds `data`, the block `region` of the leaf `name`, to the data that will be written.

        It makes a copy, so the script may then change or donate the original.
        """
        part = np.array(data, order="C")
        start = [side.start or 0 for side in region]
        self.entries[name]["parts"].append(
            {"start": start, "shape": part.shape, "offset": self._size}
        )
        self._parts.append(part)
        self._size += part.nbytes

    def write(self, checkpoint: Checkpoint) -> None:
        """Writes the array data and the JSON index into this rank's folder of the checkpoint."""
        folder = checkpoint.directory / rank_folder(checkpoint.rank)
        folder.mkdir()
        with (folder / DATA).open("wb") as file:
            for part in self._parts:
                file.write(part.reshape(-1).view(np.uint8).data)
        index = {"format": FORMAT, "version": VERSION, **self.header, "leaves": self.entries}
        # Digests that a device computes are still arrays, so that training did not wait for them.
        text = json.dumps(index, default=lambda digest: int(jax.device_get(digest)))
        (folder / self._index_name).write_text(text)


class Reader:
    """Reads the files that each rank wrote to its own folder of a JAX checkpoint.

    A folder has array data and a JSON index, which describes each leaf of the pytree. `index(rank)`
    returns any rank's index. `header` is this rank's, and `entries` is its part about the leaves. A
    rank that the saved run did not have uses the folder of `rank % checkpoint.world_size`.
    """

    def __init__(self, checkpoint: Checkpoint, index_name: str) -> None:
        self._checkpoint, self._index_name = checkpoint, index_name
        self._own = checkpoint.rank % checkpoint.world_size
        self.index = functools.cache(self._read_index)
        self.header = self.index(self._own)
        self.entries: dict[str, Entry] = self.header["leaves"]

    def read(
        self, name: str, region: Region | None = None, writer: int | None = None
    ) -> NDArray[Any]:
        """Reads the array `name` from the ranks' folders, or only its block `region`.

        `writer` is the rank whose saved copy to read, and is this rank by default.
        """
        writer = self._own if writer is None else writer
        entry = self.index(writer)["leaves"][name]
        shape, dtype = entry["shape"], jnp.dtype(entry["dtype"])
        sides = [s.indices(n) for s, n in zip(region or whole(shape), shape, strict=True)]
        low, high = [side[0] for side in sides], [side[1] for side in sides]
        result = np.empty([side[1] - side[0] for side in sides], dtype)
        ranks = range(self._checkpoint.world_size) if entry["where"] == "ranks" else [writer]
        for rank in ranks:
            for part in self.index(rank)["leaves"][name]["parts"]:
                start = part["start"]
                end = [at + length for at, length in zip(start, part["shape"], strict=True)]
                overlap = list(zip(map(max, low, start), map(min, high, end), strict=True))
                if all(first < last for first, last in overlap):
                    source = self._mapped(rank, part, dtype)
                    result[_within(overlap, low)] = source[_within(overlap, start)]
        return result

    def _mapped(self, rank: int, part: Mapping[str, Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Memory-maps one block of an array from the data file of `rank`.

        `part` gives the block's shape and its byte offset in the file.
        """
        size = math.prod(part["shape"]) * dtype.itemsize
        raw = np.memmap(self._folder(rank) / DATA, np.uint8, "r", part["offset"], (size,))
        return raw.view(dtype).reshape(part["shape"])

    def _folder(self, rank: int) -> Path:
        return self._checkpoint.directory / rank_folder(rank)

    def _read_index(self, rank: int) -> dict[str, Any]:
        path = self._folder(rank) / self._index_name
        if not path.exists():
            raise UsageError(
                f"{self._checkpoint.url} was not written by laststep.jax.State: load it with the "
                "kind of state that saved it, or start this run under another checkpoint.path"
            )
        index: dict[str, Any] = json.loads(path.read_text())
        if index["version"] > VERSION:
            raise UsageError(
                f"{self._checkpoint.url} was written by a later release of laststep: upgrade "
                "laststep to load it"
            )
        return index


def whole(shape: Sequence[int]) -> Region:
    """Returns the region that covers all of an array of this shape."""
    return (slice(None),) * len(shape)


def _within(overlap: Iterable[tuple[int, int]], origin: Sequence[int]) -> Region:
    """Converts index ranges in a whole array to slices of one block of that array.

    `overlap` has a start and a stop for each axis, and `origin` is where the block starts.
    """
    return tuple(slice(a - at, b - at) for (a, b), at in zip(overlap, origin, strict=True))
