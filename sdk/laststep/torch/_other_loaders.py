"""Data loaders of other libraries, as items of a `State`."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader


def adapt(name: str, value: Any) -> Any | None:
    """Return what `State` saves in place of `value`, or None if that is no other library's loader.

    Raises `TypeError` for a loader whose position cannot be restored.
    """
    if isinstance(value, DataLoader) and not hasattr(value, "state_dict"):
        raise TypeError(
            f"{name} is a DataLoader, which cannot tell or restore its position: "
            "use laststep.torch.Loader(dataset, batch_size, ...) in its place"
        )
    return None
