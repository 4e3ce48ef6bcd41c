"""Checkpoints and data loading for PyTorch."""

from __future__ import annotations

import importlib
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from laststep.torch._data.global_batch import GlobalBatch
    from laststep.torch._data.loader import Loader
    from laststep.torch._state.state import State

__all__ = ["GlobalBatch", "Loader", "State"]

_MODULES = {
    "GlobalBatch": "_data.global_batch",
    "Loader": "_data.loader",
    "State": "_state.state",
}
_OLDEST_TORCH = (2, 6)


def _require_supported(version: str) -> None:
    """There is no newest: `State` checks for the internals that it needs."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise ImportError(f"laststep.torch needs PyTorch {oldest} or later, and this is {version}")


if _torch := sys.modules.get("torch"):
    _require_supported(_torch.__version__)


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `_format` can read checkpoints where torch is not installed.
    if name in __all__:
        _require_supported(importlib.import_module("torch").__version__)
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
