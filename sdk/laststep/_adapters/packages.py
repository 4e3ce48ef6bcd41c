"""Imports the frameworks that the trainer's image provides, and checks their versions."""

from __future__ import annotations

import importlib
import re
from typing import Any

# The first supported release, and the first one beyond. The extras in pyproject.toml say the same.
SUPPORTED = {
    "accelerate": ("1.12", "2"),
    "jax": ("0.10", "0.11"),
    "lightning": ("2.6", "3"),
    "orbax-checkpoint": ("0.12", "0.13"),
    "pytorch_lightning": ("2.6", "3"),
    "transformers": ("4.57", "6"),
}


def requirement(package: str) -> str:
    """Returns the pip requirement for the supported releases of `package`."""
    return "{}>={},<{}".format(package, *SUPPORTED[package]) if package in SUPPORTED else package


def require(module: str, package: str | None = None) -> Any:
    """Imports and returns `module`, or raises `ImportError` with the pip command that fixes it.

    It raises if the module is missing, or if its version is outside `SUPPORTED`. `package` is the
    name on PyPI, where that is not the module's top-level name.
    """
    top = module.partition(".")[0]
    package = package or top
    advice = f"pip install '{requirement(package)}'"
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in (module, top):
            raise
        raise ModuleNotFoundError(
            f"laststep needs {package} for this: {advice}", name=top
        ) from None
    if package in SUPPORTED:
        first, beyond = map(_release, SUPPORTED[package])
        if not first <= _release(imported.__version__) < beyond:
            raise ImportError(
                f"laststep does not support {package} {imported.__version__}: {advice}"
            )
    return imported


def _release(version: str) -> list[int]:
    """Returns the first three numbers of a version string."""
    return [int(part) for part in re.findall(r"\d+", version)[:3]]
