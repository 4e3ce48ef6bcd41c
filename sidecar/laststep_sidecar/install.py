"""Copies the library into a shared volume, for a trainer whose image does not have it."""

import shutil
from pathlib import Path

import laststep_common


def install_library(destination: Path) -> Path:
    """Copies the library's packages into `destination`, and returns the launcher's path there."""
    library = Path(laststep_common.__file__).parents[1]
    compiled = shutil.ignore_patterns("__pycache__")
    for package in ("laststep", "laststep_common"):
        shutil.copytree(
            library / package, destination / package, ignore=compiled, dirs_exist_ok=True
        )
    return destination / "laststep" / "launcher"
