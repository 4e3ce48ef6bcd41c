"""Records each step of a rank for `laststep drill`, which compares two runs by these records.

It imports no framework, and looks only at those that the script has imported. A drill must find
state that the script has not declared, so it searches the heap for optimizers and schedulers.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import pickle
import random
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from laststep import _heap
from laststep._adapters.base import Adapter, jax_tree
from laststep._resume_check import drill_variables
from laststep._telemetry.metrics import to_float
from laststep_common.formats.drill import FREQUENT_VARIABLE, STEPS_VARIABLE


class Probe:
    """Appends one rank's metrics, and checksums of its state, to a JSON Lines file."""

    def __init__(self, directory: str, rank: int, state: object) -> None:
        self._path = Path(directory, f"{rank}.jsonl")
        self._state = state
        self._torch = sys.modules.get("torch")
        self._inputs: int | None = None
        self._optimizers: list[Any] = []
        self._schedulers: list[Any] = []
        if self._torch:
            self._torch.nn.modules.module.register_module_forward_pre_hook(self._digest_inputs)

    def last_step(self) -> int:
        """Returns the step at which the drill stops training.

        That is the step at which the drill's first attempt began, plus the drill's length in steps.
        """
        with self._path.open() as file:
            return int(json.loads(file.readline())["step"]) + int(os.environ[STEPS_VARIABLE])

    def frequent_steps(self) -> set[int]:
        """Returns the steps at which the drill wants frequent saves."""
        return {int(step) for step in os.environ.get(FREQUENT_VARIABLE, "").split(",") if step}

    def reported(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Records the metrics of a call of `job.report`."""
        self._write("metrics", step, {name: repr(to_float(v)) for name, v in metrics.items()})

    def joined(self, step: int) -> None:
        """Records the state with which an attempt begins."""
        self._write("joined", step, self._indicators())

    def stepped(self, step: int) -> None:
        """Records the state after a step, and the checksum of that step's batch."""
        self._write("stepped", step, {**self._indicators(), "data": self._inputs})
        self._inputs = None

    def _write(self, kind: str, step: int, values: Mapping[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"kind": kind, "step": step, "values": values}) + "\n")

    def _indicators(self) -> dict[str, Any]:
        """Returns, by name, the values that a drill compares between its two runs.

        They describe the random number generators, the weights, the learning rate schedule and the
        script's variables.
        """
        indicators: dict[str, Any] = {"rng:random": _digest(random.getstate())}
        if numpy_random := sys.modules.get("numpy.random"):
            indicators["rng:numpy"] = _digest(numpy_random.get_state())
        if self._torch:
            indicators |= self._torch_indicators(self._torch)
        if (tree := jax_tree(self._state)) is not None:
            jax = sys.modules["jax"]
            for path, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]:
                indicators[f"item:{jax.tree_util.keystr(path)}"] = _digest_leaf(jax, leaf)
        return indicators | drill_variables.read(self._weights())

    def _groups(self) -> list[Any]:
        return [group for each in self._optimizers for group in getattr(each, "param_groups", ())]

    def _weights(self) -> set[int]:
        """Returns the `id` of each tensor that is known to belong to the model."""
        modules = self._state.modules() if isinstance(self._state, Adapter) else ()
        tensors = [tensor for each in modules for tensor in (*each.parameters(), *each.buffers())]
        return set(map(id, tensors + [p for group in self._groups() for p in group["params"]]))

    def _find_optimizers(self, torch: Any) -> None:
        """Finds the optimizers in the state or else on the heap, and the schedulers on the heap."""
        known = self._state.optimizers() if isinstance(self._state, Adapter) else ()
        if not self._optimizers:  # a framework may make them only when its loop begins
            self._optimizers = _instances(torch.optim.Optimizer)
            self._schedulers = _instances(torch.optim.lr_scheduler.LRScheduler)
        self._optimizers = list(known) or self._optimizers

    def _torch_indicators(self, torch: Any) -> dict[str, Any]:
        self._find_optimizers(torch)
        groups = self._groups()
        parameters = {id(p): p for group in groups for p in group["params"]}.values()
        indicators = {
            "rng:torch": _digest_tensor(torch, torch.get_rng_state()),
            "schedule": [
                sorted({to_float(group["lr"]) for group in groups if "lr" in group}),
                sorted(getattr(each, "last_epoch", 0) for each in self._schedulers),
            ],
            "weights": sum(_digest_tensor(torch, p) for p in parameters) if groups else None,
        }
        if torch.cuda.is_initialized():
            indicators["rng:cuda"] = _digest_tensor(torch, torch.cuda.get_rng_state())
        return indicators

    def _digest_inputs(self, module: Any, inputs: tuple[Any, ...]) -> None:
        """Checksums the step's batch, as a forward pre-hook on all PyTorch modules.

        The batch is taken to be the first tensors that any module receives in the step.
        """
        torch: Any = self._torch
        if self._inputs is None and (tensors := [t for t in inputs if torch.is_tensor(t)]):
            self._inputs = sum(_digest_tensor(torch, tensor) for tensor in tensors)


def _instances(kind: type) -> list[Any]:
    """Returns all instances of `kind`, even those that `gc.freeze()` hid."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    objects = _heap.instances([kind])
    if was_frozen:
        gc.freeze()
    return objects


def _digest(value: object) -> int:
    return zlib.crc32(pickle.dumps(value))


def _digest_tensor(torch: Any, tensor: Any) -> int:
    local = tensor.detach()
    local = local.to_local() if hasattr(local, "to_local") else local
    flat = local.to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
    # `ctypes.string_at` would copy the bytes, and cannot take 2 GiB.
    return zlib.crc32((ctypes.c_char * flat.numel()).from_address(flat.data_ptr()))


def _digest_leaf(jax: Any, leaf: Any) -> int:
    if not isinstance(leaf, jax.Array):
        return zlib.crc32(sys.modules["numpy"].asarray(leaf).tobytes())
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return sum(zlib.crc32(shard.data.tobytes()) for shard in leaf.addressable_shards)
