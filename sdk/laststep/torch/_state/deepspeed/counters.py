"""Saves a DeepSpeed engine's step counts, its loss scale, and batch sizes that the run has set."""

from __future__ import annotations

import math
from typing import Any

import torch

from laststep.torch._introspection.heap import is_a

_COUNTERS = (
    *("global_steps", "global_samples", "micro_steps", "skipped_steps"),
    *("_unmanaged_backward_count", "_is_gradient_accumulation_boundary"),
    *("_step_applied", "_global_grad_norm"),
)
_OF_OPTIMIZER = ("overflow", "_global_grad_norm", "_is_gradient_accumulation_boundary")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


class Counters:
    """Saves and restores the numbers that an engine counts up, or adjusts, as it trains."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._built = self._batch_sizes()

    def state_dict(self) -> dict[str, Any]:
        """Returns the numbers by their holders. It has batch sizes only if the run has set them."""
        state = {
            label: {name: vars(holder)[name] for name in names if name in vars(holder)}
            for label, (holder, names) in self._holders().items()
        }
        sizes = self._batch_sizes()
        return state | {"batch_sizes": sizes if sizes != self._built else {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Sets the numbers that `state_dict` returned."""
        for label, (holder, _) in self._holders().items():
            vars(holder).update(state.get(label, {}))
        if sizes := state["batch_sizes"]:
            self._engine.set_train_micro_batch_size(sizes["train_micro_batch_size_per_gpu"])
            self._engine.set_train_batch_size(sizes["train_batch_size"])

    def _batch_sizes(self) -> dict[str, int]:
        return {name: getattr(self._engine, name)() for name in _BATCH_SIZES}

    def _holders(self) -> dict[str, tuple[Any, tuple[str, ...]]]:
        """Returns each object that holds some of the numbers, with the names of its attributes."""
        engine, optimizer = self._engine, self._engine.optimizer
        holders = {"engine": (engine, _COUNTERS), "optimizer": (optimizer, _OF_OPTIMIZER)}
        # A static scale is a setting, which comes from the configuration at each start.
        if engine.fp16_enabled() and engine.dynamic_loss_scale():
            own = vars(optimizer)
            scaler = own.get("loss_scaler") or own.get("loss_scale_config") or optimizer
            holders["loss_scale"] = scaler, _LOSS_SCALE
        return holders


def replay_bias_correction(optimizer: Any) -> None:
    """Brings the powers of the betas in a `DeepSpeedCPUAdam` to what its loaded steps made them.

    Its C++ object multiplies them up step by step. After a jump it calls `pow`, which rounds
    differently. So the steps are counted again, on a tensor of one element.
    """
    if not (is_a(optimizer, "DeepSpeedCPUAdam") and optimizer.state):
        return
    steps = max(int(state.get("step", 0)) for state in optimizer.state.values())
    group = optimizer.param_groups[-1]
    if math.pow(max(group["betas"]), steps) < 1e-9:  # too small to change 1 - beta**step
        return
    settings = 0.0, *group["betas"], group["eps"], 0.0, group["bias_correction"]
    tensors = [torch.zeros(1, dtype=torch.float32, device="cpu") for _ in range(4)]
    for step in range(1, steps + 1):
        optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, *settings, *tensors)
