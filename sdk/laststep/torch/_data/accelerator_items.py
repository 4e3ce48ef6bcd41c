"""Lists what a `State` saves when it is given an `Accelerator` of Hugging Face Accelerate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from laststep.torch._introspection.heap import is_a


def is_accelerator(value: Any) -> bool:
    """Returns whether `value` is an `Accelerator` of Accelerate, and not Lightning's."""
    return is_a(value, "Accelerator") and hasattr(value, "gradient_state")


def parts_of(accelerator: Any) -> dict[str, Any]:
    """Returns, by name, all that `accelerator.save_state()` would save, and its data loaders."""
    # Accelerate has no public list of what it has prepared.
    groups = {
        "model": accelerator._models,
        "optimizer": accelerator._optimizers,
        "scheduler": accelerator._schedulers,
        "loader": accelerator._dataloaders,
        "registered": accelerator._custom_objects,
        "scaler": [accelerator.scaler] if accelerator.scaler is not None else [],
        "accumulation": [_Accumulation(accelerator)],
    }
    return {
        f"{name}_{at}" if at else name: each
        for name, group in groups.items()
        for at, each in enumerate(group)
    }


class _Accumulation:
    """The count of passes by which `accelerator.accumulate()` decides when to make an update."""

    def __init__(self, accelerator: Any) -> None:
        # A closure, so that the State does not search the accelerator for changed attributes.
        self._accelerator: Callable[[], Any] = lambda: accelerator

    def state_dict(self) -> dict[str, Any]:
        """Returns the count, and whether the last pass made an update."""
        accelerator = self._accelerator()
        return {"step": accelerator.step, "sync_gradients": accelerator.sync_gradients}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a result of `state_dict`."""
        accelerator = self._accelerator()
        accelerator.step, accelerator.sync_gradients = state["step"], state["sync_gradients"]
