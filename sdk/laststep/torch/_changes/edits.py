"""Distinguishes a value that the user has edited from a value that differs at every start."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_NUMBER = re.compile(r"(?<![\w.])[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])")
_LARGEST_FILE = 1 << 20
_SHOWN = 4
_IMPORTED = time.monotonic()
_LONGEST_START_SECONDS = 3600


def command_digest() -> str:
    """Returns a checksum of the script's arguments and of the files that they name."""
    return f"{zlib.crc32(_command().encode(errors='replace')):08x}"


def is_typed_by_user(value: Any, key: str | int = "", *, command_changed: bool = True) -> bool:
    """Returns whether `value` looks like a setting that the user chose, not a generated value.

    A setting appears in the command line, in a file that the command line names, or in an
    environment variable. A generated id, time or seed does not. Integers often match by chance, so
    they count only in a command line that has changed since the checkpoint, or in a variable named
    after `key`, the attribute's name. Booleans and `None` count as settings.
    """
    if not isinstance(key, str):
        return False  # an element of a list, such as a random order
    if value is None or isinstance(value, bool):
        return True
    if isinstance(value, tuple):
        return all(is_typed_by_user(each, key, command_changed=command_changed) for each in value)
    # Any command and any environment have some small integers, which a random draw may match.
    is_common = type(value) is int
    variables = [v for name, v in os.environ.items() if not is_common or key.upper() in name]
    text = "\n".join([*variables, _command() if command_changed or not is_common else ""])
    if isinstance(value, int | float):
        return value in {float(each.replace("_", "")) for each in _NUMBER.findall(text)}
    return str(value) in text


def is_clock_reading(value: Any) -> bool:
    """Returns whether `value` looks like a recent `time.time()` or `time.perf_counter()`."""
    if type(value) is not float or round(value, 3) == value:
        return False
    is_wall_time = 0 <= time.time() - value <= _LONGEST_START_SECONDS
    return is_wall_time or _IMPORTED <= value <= time.monotonic()


def summarize(notes: Sequence[str]) -> str:
    """Joins the first few of `notes` into one text for a message, and counts the rest."""
    hidden = len(notes) - _SHOWN
    return "; ".join([*notes[:_SHOWN], *([f"and {hidden} more"] if hidden > 0 else [])])


def _command() -> str:
    """Returns the script's arguments, followed by the content of the files that they name."""
    return "\n".join([*sys.argv, *map(_content, sys.argv)])


def _content(argument: str) -> str:
    """Returns the text of the small file that a command-line argument names, or an empty string."""
    path = Path(argument.rpartition("=")[2])
    with contextlib.suppress(OSError, ValueError):  # most arguments name no file
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
            return path.read_text(errors="replace")
    return ""
