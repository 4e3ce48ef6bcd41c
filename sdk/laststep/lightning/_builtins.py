"""Distinguishes the classes and functions that Lightning defines from those of the script.

It works with both the `lightning` and the `pytorch_lightning` package.
"""

from __future__ import annotations

from typing import Any

from laststep._adapters import trainers


def builtin_callbacks(trainer: Any, name: str) -> list[Any]:
    """Returns the Trainer's callbacks that are instances of Lightning's class called `name`."""
    return [callback for callback in trainer.callbacks if is_builtin(callback, name)]


def is_builtin(value: Any, name: str) -> bool:
    """Returns whether `value` is an instance of Lightning's class called `name`."""
    return any(kind.__name__ == name and defined_by_lightning(kind) for kind in type(value).__mro__)


def defined_by_lightning(definition: Any) -> bool:
    """Returns whether a class or a function is defined by Lightning itself."""
    return trainers.package_of(definition) in ("lightning", "pytorch_lightning")
