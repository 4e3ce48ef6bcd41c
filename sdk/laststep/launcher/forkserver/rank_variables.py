"""Stops imports that read a variable such as `RANK`, and sets those variables after the fork.

The fork server has no rank, so a module that reads one while it is imported would get a wrong
value. The module is named from the call stack, because nothing else shows who reads `os.environ`.
"""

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
    """Aborts an import that reads a variable such as `RANK`, which the fork server lacks."""


@contextlib.contextmanager
def watch_imports() -> Iterator[list[str]]:
    """Aborts any import in the block that reads one of the `ATTEMPT_VARIABLES`.

    Yields a list that gets an entry "NAME in MODULE" for each such read. Reads by compiled code are
    not seen.
    """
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
    """Returns the name of the module whose code has made the current read of `os.environ`."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _ENVIRON_MODULES:
        frame = frame.f_back
    return str(frame and frame.f_globals.get("__name__"))


def apply(own: Mapping[str, str]) -> None:
    """Sets a newly forked rank's own environment variables, such as `RANK`, from `own`.

    It also updates `rank_zero_only.rank` in Lightning and TorchMetrics, which read the rank when
    the fork server imported them.
    """
    for name, value in own.items():
        os.environ.setdefault(name, value)  # what an import has set stands, as in a cold rank
    for module_name, name in _MODULES_THAT_COPY_RANK.items():
        if module := sys.modules.get(module_name):
            module.rank_zero_only.rank = int(os.environ[name])
