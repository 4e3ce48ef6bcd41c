"""Finds the tensors that a DeepSpeed engine's optimizer updates, and says how they are cut.

The engine wraps the script's optimizer, here called the *inner* one. Under ZeRO or in 16 bits, the
inner optimizer trains *master weights*: flat copies of many parameters, or this rank's partition of
those. Otherwise the master weights are the parameters themselves.
"""

from __future__ import annotations

import zlib
from typing import Any

import torch

from laststep.torch._introspection.heap import is_a

_PARTITIONED = {
    "DeepSpeedZeroOptimizer": "round_robin_bit16_groups",
    "DeepSpeedZeroOptimizer_Stage3": "fp16_groups",
    "BF16_Optimizer": "bf16_groups",
}
_WHOLE = {"FP16_Optimizer": "fp16_groups", "FP16_UnfusedOptimizer": "fp16_groups"}
_WRAPPERS = _PARTITIONED | _WHOLE
"""For each wrapper, its attribute that lists the parameters in their order in the master weights.

Subclasses are left out on purpose: DeepSpeed's own keep state in other threads and processes.
"""


def is_known(engine: Any) -> bool:
    """Returns whether this module knows where the engine's optimizer keeps its state."""
    return engine.optimizer is engine.basic_optimizer or _wrapper(engine) in _WRAPPERS


def is_partitioned(engine: Any) -> bool:
    """Returns whether each data-parallel rank has only a part of the optimizer's state."""
    return _wrapper(engine) in _PARTITIONED


def inner_optimizers(engine: Any) -> list[Any]:
    """Returns the optimizers that make the updates, or none if the engine only does inference.

    With a partial offload there is a second one, for the partitions that stay on the GPU.
    """
    if engine.basic_optimizer is None or is_a(engine.basic_optimizer, "DummyOptim"):
        return []
    if engine.optimizer is engine.basic_optimizer:
        return [engine.optimizer]
    found = (getattr(engine.optimizer, name, None) for name in ("optimizer", "backup_optimizer"))
    return [each for each in found if each is not None]


def masters(engine: Any) -> list[torch.Tensor]:
    """Returns this rank's master weights, by which the inner optimizers key their state."""
    # ZeRO-3 puts each one into its parameter group only for the moment of its update.
    if hasattr(engine.optimizer, "fp32_partitioned_groups_flat"):
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [each for group in inner_optimizers(engine)[0].param_groups for each in group["params"]]


def describe(engine: Any) -> dict[str, Any]:
    """Returns, as JSON data, what has to be equal for one engine to load another's optimizer.

    `order` is a checksum of which parameter lies where in the master weights.
    """
    if attribute := _WRAPPERS.get(_wrapper(engine)):
        groups = getattr(engine.optimizer, attribute)
    else:
        groups = [group["params"] for group in engine.optimizer.param_groups]
    names = [[engine.param_names.get(each) for each in group] for group in groups]
    paddings = getattr(engine.optimizer, "round_robin_bit16_padding", ())
    return {
        "wrapper": _wrapper(engine) if attribute else None,
        "optimizer": type(inner_optimizers(engine)[0]).__name__,
        "order": zlib.crc32(repr([names, [each for each in paddings if any(each)]]).encode()),
        "masters": [[each.numel(), str(each.dtype)] for each in masters(engine)],
    }


def _wrapper(engine: Any) -> str:
    return type(engine.optimizer).__name__
