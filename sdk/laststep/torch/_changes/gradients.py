"""Saves the gradients that a later step will use, and leaves out those already applied.

A loop that counts each micro-batch as a step has *pending* gradients between steps, and they belong
in a checkpoint. A loop that calls `zero_grad()` first has *spent* gradients, which do not.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from laststep.torch._checkpoint.collector import Collector
from laststep.torch._checkpoint.restorer import Restorer
from laststep.torch._checkpoint.tensors import is_sharded
from laststep.torch._checkpoint.values import decode, encode

_MARK = "_laststep_spent_at"
_KEPT_ACROSS_UPDATES = -1
_ZEROS = "zeros"


def mark_spent(optimizer: torch.optim.Optimizer) -> None:
    """Marks the gradients that `optimizer` has just applied, so that a save leaves them out."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                # One that outlived an earlier update was not set to None, and may not have been
                # zeroed. Views of DDP's buckets outlive updates either way.
                outlived = hasattr(gradient, _MARK) and not gradient._is_view()
                setattr(gradient, _MARK, _KEPT_ACROSS_UPDATES if outlived else _writes(gradient))
                # FSDP1 makes new views of its flat gradient in each forward pass.
                if (flat := _flat_gradient(parameter)) is not None:
                    setattr(flat, _MARK, getattr(gradient, _MARK))


def _flat_gradient(parameter: Any) -> Any:
    """Returns the tensor of which FSDP1 has made a parameter's gradient a view, or `None`."""
    return parameter.grad._base if "_fsdp_flattened" in vars(parameter) else None


def save(name: str, parameters: Mapping[str, Any], tensors: Collector) -> dict[str, Any]:
    """Returns the gradients that no optimizer has applied yet, by their parameters' paths."""
    saved = {}
    for path, parameter in parameters.items():
        gradient = parameter.grad
        if gradient is None:
            continue
        mark = getattr(gradient, _MARK, getattr(_flat_gradient(parameter), _MARK, None))
        if mark == _writes(gradient):
            continue
        if is_sharded(gradient):
            # Ranks have to agree on what is written, and one rank's shard may be all zeros.
            partial = any(each.is_partial() for each in gradient.placements)
            value = [gradient._local_tensor, _partial_axes(gradient)] if partial else gradient
        else:
            value = gradient if gradient.is_sparse or gradient.any() else _ZEROS
        saved[path] = encode(value, f"{name}/{path}.grad", tensors)
    return saved


def load(saved: Mapping[str, Any], parameters: Mapping[str, Any], tensors: Restorer) -> None:
    """Gives the parameters the gradients that `save` returned, in place where possible."""
    for path, node in saved.items():
        if (parameter := parameters.get(path)) is None:
            continue
        if node == _ZEROS:
            old = parameter.grad
            gradient = torch.zeros_like(parameter) if old is None else old.zero_()
        elif isinstance(node, list):
            gradient = _as_partial(parameter, *decode(node, None, tensors))
        else:
            has_one = parameter.grad is not None
            gradient = decode(node, parameter.grad if has_one else parameter, tensors, has_one)
        setattr(gradient, _MARK, _KEPT_ACROSS_UPDATES)
        parameter.grad = gradient
    tensors.read()


def _writes(gradient: Any) -> int:
    """Returns a count that rises with each write to a gradient."""
    # FSDP adds to a DTensor's shard directly, which the DTensor's own version does not show.
    shard = gradient._local_tensor._version if is_sharded(gradient) else 0
    return int(gradient._version + shard)


def _partial_axes(gradient: Any) -> list[bool]:
    """Returns, for each mesh dimension, whether a DTensor still has to be reduced across it."""
    return [each.is_partial() for each in gradient.placements]


def _as_partial(parameter: Any, local: torch.Tensor, axes: list[bool]) -> Any:
    """Builds a DTensor gradient that is yet to be summed across ranks, from this rank's `local`.

    `axes` says, for each dimension of the parameter's mesh, whether that sum is still to be done.
    """
    from torch.distributed.tensor import DTensor, Partial

    placements = [
        Partial() if partial else each
        for partial, each in zip(axes, parameter.placements, strict=True)
    ]
    mesh = parameter.device_mesh
    return DTensor.from_local(
        local, mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )
