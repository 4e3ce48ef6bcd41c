"""The variables that only a rank has, such as RANK, and the modules that read them at import."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from laststep.launcher.environment import ATTEMPT_VARIABLES

# Modules that only copy a variable to `rank_zero_only.rank`, which `apply` can do later.
_MODULES_THAT_COPY_RANK = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
_ENVIRON_MODULES = ("os", "collections.abc", "_collections_abc", __name__)


class _AbortImport(BaseException):
    """The import must not go on, or it would do in every pod what only rank 0 should."""


@contextlib.contextmanager
def watch_imports() -> Iterator[list[str]]:
    """Yields a list that grows by `NAME in MODULE`. What compiled code reads is not seen."""
    readers: list[str] = []
    kind: Any = type(os.environ)
    get = kind.__getitem__

    def check_and_get(self: Any, key: Any) -> Any:
        if (
            key in ATTEMPT_VARIABLES
            and (module := _calling_module()) not in _MODULES_THAT_COPY_RANK
        ):
            readers.append(f"{key} in {module}")
            raise _AbortImport
        return get(self, key)

    kind.__getitem__ = check_and_get
    try:
        yield readers
    finally:
        kind.__getitem__ = get


def _calling_module() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _ENVIRON_MODULES:
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))


def apply(own: Mapping[str, str]) -> None:
    for name, value in own.items():
        os.environ.setdefault(name, value)  # what an import has set stands, as in a cold rank
    for module_name, name in _MODULES_THAT_COPY_RANK.items():
        if module := sys.modules.get(module_name):
            module.rank_zero_only.rank = int(os.environ[name])
