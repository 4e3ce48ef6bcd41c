"""Finds the plain tensors inside DTensors and wrapper subclasses, such as torchao's.

A *wrapper subclass* has no memory of its own. It names its inner tensors in `__tensor_flatten__`,
which also returns its *context*: the other values that it takes to build it again.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

_CACHES = ("_precomputed_scale",)
"""Inner tensors that torchao derives from a float8 weight, and derives again if they are `None`."""


def is_sharded(tensor: Any) -> bool:
    """Returns whether `tensor` is a DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_shard(tensor: Any) -> Any:
    """Returns this rank's shard of a DTensor, or any other tensor itself."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def is_wrapper(tensor: Any) -> bool:
    """Returns whether `tensor` is of a wrapper subclass other than DTensor."""
    kind = type(tensor)
    return (
        hasattr(kind, "__tensor_flatten__")
        # The inner tensor of a collective's result may not have been written yet.
        and kind.__name__ != "AsyncCollectiveTensor"
        and not (is_sharded(tensor) or tensor.is_nested)
    )


def flatten(wrapper: Any) -> tuple[dict[str, Any], Any]:
    """Returns a wrapper subclass's inner tensors by their names, and its context."""
    # Asked about a cache, torchao would wait for the GPU. Its `detach` leaves the cache out.
    has_cache = any(vars(wrapper).get(name) is not None for name in _CACHES)
    names, context = (wrapper.detach() if has_cache else wrapper).__tensor_flatten__()
    inner = {name: getattr(wrapper, name) for name in names if name not in _CACHES}
    return {name: each for name, each in inner.items() if each is not None}, context


def drop_caches(tensor: Any) -> None:
    """Makes a wrapper subclass forget what it has derived from values that a load replaces."""
    fields = vars(local_shard(tensor))
    fields.update({name: None for name in _CACHES if name in fields})


def leaves(tensor: Any) -> Iterator[Any]:
    """Yields the plain tensors that hold this rank's part of a tensor."""
    local = local_shard(tensor)
    if not is_wrapper(local):
        yield local
        return
    for each in flatten(local)[0].values():
        yield from leaves(each)


def local_data(tensor: Any) -> Any:
    """Returns the plain tensor with this rank's elements of `tensor`, if there is one.

    A subclass that wraps one tensor of its own shape and type is looked through. Any other, such as
    a quantized one, is returned as it is.
    """
    local = local_shard(tensor)
    if is_wrapper(local) and len(inner := list(leaves(local))) == 1:
        return inner[0] if (inner[0].shape, inner[0].dtype) == (local.shape, local.dtype) else local
    return local


def class_name(kind: type) -> str:
    """Returns a class's name with its package. Releases often move a class within that."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"


def find_class(name: str) -> Any:
    """Returns the wrapper subclass with this `class_name`. It imports nothing."""
    waiting = torch.Tensor.__subclasses__()
    while waiting:
        kind = waiting.pop()
        if class_name(kind) == name and hasattr(kind, "__tensor_unflatten__"):
            return kind
        waiting += kind.__subclasses__()
    raise ValueError(
        f"the checkpoint holds a tensor of the class {name}, which the script has not imported: "
        "import it before laststep.join()"
    )


def as_shard_of(like: Any, local: torch.Tensor) -> Any:
    """Returns a DTensor that is sharded like `like`, and has `local` as this rank's shard."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
