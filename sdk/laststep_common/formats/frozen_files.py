"""Names the tensor files that hold frozen weights.

The name has a hash of the file's tensors and the CRC-32 of its bytes, and a file gets it only once
it is whole. So whoever has a file of that name can link or copy it, and need not be sent another.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

SUFFIX = r"-frozen-[0-9a-f]{32}-[0-9a-f]{8}"
"""The pattern of what such a name has after the number, where any other tensor file's ends."""

_NAME = re.compile(rf"(?:rank-\d+/)?tensors(?:-shards)?-\d+{SUFFIX}\.safetensors")
_SOURCES = 8


def prefix(kind: str, digest: str) -> str:
    """Returns how the name of a file begins, given its kind and the hash of its tensors."""
    return f"{kind}-00000-frozen-{digest[:32]}"  # a reader looks for a number after the kind


def name(beginning: str, crc32: int) -> str:
    """Returns a file's name, given its `prefix` and its CRC-32."""
    return f"{beginning}-{crc32:08x}.safetensors"


def is_frozen(path: str) -> bool:
    """Returns whether a file in a checkpoint, or in a rank's folder, is named after its content."""
    return _NAME.fullmatch(path) is not None


def prefix_of(file: str) -> str:
    """Returns the `prefix` in a file's name."""
    return file.rpartition("-")[0]


def crc32_of(file: str) -> int:
    """Returns the CRC-32 in a file's name."""
    return int(file.rpartition("-")[2].partition(".")[0], 16)


def sources_among(folders: Iterable[str]) -> list[str]:
    """Returns the saves in which to look for a file, newest first, given a path's folders."""
    return sorted((each for each in folders if each.startswith("step-")), reverse=True)[:_SOURCES]
