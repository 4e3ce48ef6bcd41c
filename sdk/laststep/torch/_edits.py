"""Tells a value that the user has edited from one that differs at every start."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_NUMBER = re.compile(r"(?<![\w.])[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.])")
_LARGEST_FILE = 1 << 20
_SHOWN = 4


def is_typed_by_user(value: Any) -> bool:
    """Return whether `value` is written in the command, the environment, or a file of the command.

    A run's id, a time or a random seed is in none of those. Scripts keep such values in a State
    so that they are restored, whereas a setting that they keep there has to follow an edit.
    """
    if value is None or isinstance(value, bool):
        return True
    if isinstance(value, tuple):
        return all(map(is_typed_by_user, value))
    text = "\n".join([*sys.argv, *os.environ.values(), *map(_content, sys.argv)])
    if isinstance(value, int | float):
        return value in {float(each.replace("_", "")) for each in _NUMBER.findall(text)}
    return str(value) in text


def listed(notes: Sequence[str]) -> str:
    """Return the first few notes as one text, with the count of the rest."""
    hidden = len(notes) - _SHOWN
    return "; ".join([*notes[:_SHOWN], *([f"and {hidden} more"] if hidden > 0 else [])])


def _content(argument: str) -> str:
    path = Path(argument.rpartition("=")[2])
    with contextlib.suppress(OSError, ValueError):  # most arguments name no file
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
            return path.read_text(errors="replace")
    return ""
