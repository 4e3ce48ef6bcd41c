"""Marks a checkpoint as holding NaN, judging by the loss that the script gives to `job.report`.

This is for a script's own state object. The adapters check the weights themselves.
"""

from __future__ import annotations

import math
import sys
from typing import Any

from laststep import _heap
from laststep._adapters.base import Adapter, jax_tree
from laststep._telemetry.metrics import Metrics
from laststep.checkpoint import Checkpoint
from laststep_common.losses import is_training_loss

_STEP_SKIPPERS = {"DynamicScale", "DynamicLossScale", "ApplyIfFiniteState", "LossScaleOptimizer"}
"""The names of the classes with which Flax, JMP, Optax and Keras skip a step that overflows."""


def check(state: object, metrics: Metrics, checkpoint: Checkpoint) -> None:
    """Marks the checkpoint as holding NaN if a NaN in the reported loss has reached the weights.

    A `GradScaler`, or the script itself, may have skipped that update. So if the process has
    PyTorch optimizers, their parameters are checked. With another framework's loss scaler, two
    losses in a row must be NaN.
    """
    if isinstance(state, Adapter) and (
        state.modules() or state.optimizers() or jax_tree(state) is not None
    ):
        return
    for name in filter(is_training_loss, metrics.names()):
        metrics.catch_up()
        before, last = metrics.last_two(name)
        if last is None or math.isfinite(last):
            continue
        if optimizers := _torch_optimizers():
            from laststep.torch._checkpoint.finite import FiniteCheck

            FiniteCheck().mark(checkpoint, (), optimizers)
        elif math.isnan(last):
            kinds = set(map(type, _heap.instances([object])))
            may_be_skipped = any(kind.__name__ in _STEP_SKIPPERS for kind in kinds)
            if not may_be_skipped or (before is not None and math.isnan(before)):
                checkpoint.mark_not_finite(f"the reported {name}")
        return


def _torch_optimizers() -> list[Any]:
    """Returns the PyTorch optimizers of this process."""
    base = getattr(sys.modules.get("torch.optim"), "Optimizer", None)
    found = _heap.instances([base]) if base else []
    return [each for each in found if hasattr(each, "param_groups")]
