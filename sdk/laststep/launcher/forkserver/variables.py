"""The variables that only a rank has, such as RANK, and the modules that read them at import."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from laststep.launcher.environment import PER_RANK

# Modules that only copy a variable to `rank_zero_only.rank`, which `adopt` can do later.
_RANK_KEEPERS = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
_PLUMBING = ("os", "collections.abc", "_collections_abc", __name__)


class _Halt(BaseException):
    """The import must not go on, or it would do in every pod what only rank 0 should."""


@contextlib.contextmanager
def watched() -> Iterator[list[str]]:
    """Yields a list that grows by `NAME in MODULE`. What compiled code reads is not seen."""
    readers: list[str] = []
    kind: Any = type(os.environ)
    get = kind.__getitem__

    def note_and_get(self: Any, key: Any) -> Any:
        if key in PER_RANK and (module := _caller()) not in _RANK_KEEPERS:
            readers.append(f"{key} in {module}")
            raise _Halt
        return get(self, key)

    kind.__getitem__ = note_and_get
    try:
        yield readers
    finally:
        kind.__getitem__ = get


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))


def adopt(own: Mapping[str, str]) -> None:
    for name, value in own.items():
        os.environ.setdefault(name, value)  # what an import has set stands, as in a cold rank
    for keeper, name in _RANK_KEEPERS.items():
        if module := sys.modules.get(keeper):
            module.rank_zero_only.rank = int(os.environ[name])
