"""Hands the library to a trainer whose image does not have it."""

import shutil
from pathlib import Path

import laststep


def install_library(destination: Path) -> Path:
    """Returns the launcher's path."""
    library = Path(laststep.__file__).parents[1]
    compiled = shutil.ignore_patterns("__pycache__")
    for package in ("laststep", "laststep_protocol"):
        shutil.copytree(
            library / package, destination / package, ignore=compiled, dirs_exist_ok=True
        )
    return destination / "laststep" / "launcher"
