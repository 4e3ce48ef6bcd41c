"""Restores the layers of bitsandbytes, whose `load_state_dict` refuses their own `state_dict`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from laststep.torch._checkpoint.tensors import TYPES
from laststep_common.formats.tensor_files import is_tensor

_UNLISTED = re.compile(r"(?<![^.])_(?:checkpoint|fsdp)_wrapped_module\.")
"""Matches the parts of a module's path that its wrappers leave out of a `state_dict`."""


def layers(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields each quantized layer in a module, with the prefix of its keys in a `state_dict`."""
    if (package := sys.modules.get("bitsandbytes.nn")) is None:
        return
    for path, part in module.named_modules(remove_duplicate=False):
        if isinstance(part, (package.Linear4bit, package.Linear8bitLt)):
            yield _UNLISTED.sub("", f"{path}." if path else ""), part


def cast_bias(layer: Any, saved: Any) -> None:
    """Gives a layer's bias its saved type, as the first forward pass had given it the input's."""
    bias = layer._parameters.get("bias")
    if bias is not None and is_tensor(saved) and bias.dtype != TYPES[saved["dtype"]]:
        bias.data = bias.data.to(TYPES[saved["dtype"]])


def scale_keys(layer: Any) -> list[str]:
    """Returns the keys in a layer's `state_dict` that describe how its weight is quantized."""
    entries: dict[str, Any] = {}
    layer._save_to_state_dict(entries, "", True)
    return [key for key in entries if key == "SCB" or key.startswith("weight.")]


def restore_offsets(module: nn.Module, loaded: Mapping[str, torch.Tensor]) -> None:
    """Restores the one number of each 4-bit layer that the `state_dict` `loaded` has only as text.

    The other scales are read in place.
    """
    for prefix, layer in layers(module):
        state = vars(layer.weight).get("quant_state")
        if state is not None and state.nested:
            scales = {key: loaded[prefix + key] for key in scale_keys(layer)}
            state.offset.copy_(type(state).from_dict(scales, state.offset.device).offset)
