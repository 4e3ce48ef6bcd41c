"""Converts a tensor of a wrapper subclass to its entry in `state.json`, and restores it.

The entry names the class, and has a reference for each inner tensor. Inside a DTensor those are
each rank's own, since nothing says how the blocks of a quantized shard could be cut anew.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch

from laststep.torch._checkpoint import wrappers
from laststep.torch._checkpoint.collector import Collector, Scope
from laststep.torch._checkpoint.restorer import Restorer
from laststep.torch._checkpoint.tensors import CODES, fits, local_box, split_axes
from laststep_common.formats.tensor_files import SUBCLASS


def encode_wrapper(
    tensor: Any,
    path: str,
    tensors: Collector,
    scope: Scope,
    encode: Callable[..., Any],
    decode: Callable[..., Any],
) -> Any:
    """Returns the entry for a wrapper subclass, or for a DTensor of one, and adds its tensors.

    `encode` and `decode` convert any other value.
    """
    local = wrappers.local_shard(tensor)
    inner, context = wrappers.flatten(local)
    saved_context = _context_entry(context, encode, decode)
    adds_nothing = not saved_context or (not context and isinstance(tensor, torch.nn.Parameter))
    if tensor.dtype not in CODES or (adds_nothing and wrappers.local_data(local) is not local):
        return tensors.add(path, tensor, scope)  # as a plain tensor, which any mesh can load
    node: dict[str, Any] = {SUBCLASS: wrappers.class_name(type(local))}
    node |= {"dtype": CODES[tensor.dtype], "shape": list(tensor.shape), "stride": local.stride()}
    if local is not tensor:
        scope = Scope.OWN
        node |= {"sharded": split_axes(tensor), "shard": _shard(tensor)}
    if not saved_context:
        tensors.in_place_only.append(path)
    node["inner"] = {
        name: encode(each, f"{path}.{name}", tensors, scope) for name, each in inner.items()
    }
    return node | saved_context


def decode_wrapper(
    node: dict[str, Any],
    like: Any,
    tensors: Restorer,
    in_place: bool,
    encode: Callable[..., Any],
    decode: Callable[..., Any],
) -> Any:
    """Returns the tensor for a result of `encode_wrapper`, which is `like` if that can be kept."""
    like = tensors.template(node, like)
    if "shard" in node and (not wrappers.is_sharded(like) or node["shard"] != _shard(like)):
        raise ValueError(
            f"the checkpoint holds shards of the class {node[SUBCLASS]}, which cannot be cut anew. "
            "Go back to the size and the mesh that saved it"
        )
    local = wrappers.local_shard(like)
    if in_place and fits(node, like):
        inner, context = wrappers.flatten(local)
        for name, each in inner.items():
            decode(node["inner"][name], each, tensors, True)
        wrappers.drop_caches(local)
        now = _context_entry(context, encode, decode)
        if "context" in node and now != {"context": node["context"]}:
            vars(local).update(vars(_build(node, inner, decode(node["context"], None, tensors))))
        return like
    if "context" not in node or (wrappers.is_sharded(like) and "shard" not in node):
        raise ValueError(
            f"the checkpoint holds a {node[SUBCLASS]} of shape {node['shape']}, and the script has "
            "none like it to load it into. Build that before laststep.join(), as when it was saved"
        )
    device = next(wrappers.leaves(like)) if isinstance(like, torch.Tensor) else None
    inner = {name: decode(each, device, tensors) for name, each in node["inner"].items()}
    tensors.read()  # a constructor may check or convert its tensors
    built = _build(node, inner, decode(node["context"], None, tensors))
    return wrappers.as_shard_of(like, built) if "shard" in node else built


def _build(node: dict[str, Any], inner: dict[str, Any], context: Any) -> Any:
    shape = torch.Size(node["shard"][1] if "shard" in node else node["shape"])
    kind = wrappers.find_class(node[SUBCLASS])
    return kind.__tensor_unflatten__(inner, context, shape, tuple(node["stride"]))


def _shard(tensor: Any) -> list[list[int]]:
    """Returns the offsets and the shape of this rank's shard of a DTensor, as JSON data."""
    box = local_box(tensor)
    return [list(box.offsets), list(box.shape)]


def _context_entry(
    context: Any, encode: Callable[..., Any], decode: Callable[..., Any]
) -> dict[str, Any]:
    """Returns `{"context": ...}` if a context comes back from JSON as it is, and otherwise `{}`."""
    try:
        text = json.dumps(encode(context, "", Collector(0, 1)))
    except TypeError:
        return {}
    # A device may have another number after a restart.
    if '"$tensor"' in text or '"$device"' in text:
        return {}
    node = json.loads(text)
    return {"context": node} if repr(decode(node, None, None)) == repr(context) else {}
