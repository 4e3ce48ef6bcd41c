"""Counters that travel with every checkpoint and show in the job's status."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from laststep._telemetry.metrics import local


@dataclass
class TrainState:
    """`job.train_state`. The library keeps `step`; the script keeps the rest. Rank 0's counts."""

    step: int = 0
    consumed_train_samples: int = 0
    skipped_train_samples: int = 0
    consumed_valid_samples: int = 0
    floating_point_operations_so_far: float = 0.0
    do_train: bool = False
    do_valid: bool = False
    do_test: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        """Keeps plain numbers, so that a bad value fails here, and not in some later save."""
        if name not in _TYPES:
            raise AttributeError(f"TrainState has no {name!r}; it has {', '.join(_TYPES)}")
        value = local(value, name)
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, not {value}")
        self.__dict__[name] = _TYPES[name](value)

    def state_dict(self) -> dict[str, Any]:
        return self.__dict__.copy()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, kind in _TYPES.items():
            setattr(self, name, state.get(name, kind()))


_TYPES: dict[str, Any] = {field.name: type(field.default) for field in fields(TrainState)}
