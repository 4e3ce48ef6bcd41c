"""Defines the counters that are saved with every checkpoint and shown in the job's status."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from laststep._telemetry.metrics import local


@dataclass
class TrainState:
    """The counters in `job.train_state`, which are saved with every checkpoint.

    The library keeps `step`, and the script keeps the rest. Rank 0's values are saved, restored on
    all ranks, and shown as `status.trainState`. The class has `state_dict` and `load_state_dict`,
    so `torch.distributed.checkpoint` takes it too.

    Raises:
        AttributeError: The script assigns a counter that does not exist.
        ValueError: The script assigns NaN or infinity.
        TypeError: The script assigns something that is no number, or a sharded DTensor.

    Example:
        ```python
        for step in job.steps(10_000):
            train_one_step()
            job.train_state.consumed_train_samples += global_batch_size
        ```
    """

    step: int = 0
    """The number of completed steps, which the library keeps equal to `job.step`."""
    consumed_train_samples: int = 0
    """The number of training samples that the script has read."""
    skipped_train_samples: int = 0
    """The number of training samples that the script has skipped."""
    consumed_valid_samples: int = 0
    """The number of validation samples that the script has read."""
    floating_point_operations_so_far: float = 0.0
    """The number of floating-point operations that training has taken."""
    do_train: bool = False
    """Whether the run has a training phase. The library only stores this flag."""
    do_valid: bool = False
    """Whether the run has a validation phase. The library only stores this flag."""
    do_test: bool = False
    """Whether the run has a test phase. The library only stores this flag."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Stores the value as a plain number, so that a bad one fails here and not in a save."""
        if name not in _TYPES:
            raise AttributeError(f"TrainState has no {name!r}; it has {', '.join(_TYPES)}")
        value = local(value, name)
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, not {value}")
        self.__dict__[name] = _TYPES[name](value)

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the counters.

        Returns:
            A dictionary from each counter's name to its value.
        """
        return self.__dict__.copy()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets all counters.

        Args:
            state: What `state_dict` has returned. A counter that it lacks is reset to its default.
        """
        for name, kind in _TYPES.items():
            setattr(self, name, state.get(name, kind()))


_TYPES: dict[str, Any] = {field.name: type(field.default) for field in fields(TrainState)}
