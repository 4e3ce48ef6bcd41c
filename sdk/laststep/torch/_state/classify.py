"""Turns the values that a script gives a State into items."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from laststep.torch._changes.digests import generator_state
from laststep.torch._changes.schedules import is_scheduler
from laststep.torch._data import accelerator_items, other_loaders
from laststep.torch._introspection.heap import is_a
from laststep.torch._state.deepspeed import engine as deepspeed
from laststep.torch._state.items import (
    AttributesOf,
    AttributesOnly,
    Container,
    Generator,
    Item,
    Module,
    Scheduler,
    Tensor,
    entries_of,
)
from laststep.torch._state.optimizers import Parameters, optimizer_item


def items_of(name: str, value: Any, parameters: Parameters) -> Iterator[Item]:
    """Yields the items that save and restore one argument of `State`, picking their class by type.

    That is one item, unless `value` is an Accelerator, a DeepSpeed engine or a container of
    stateful objects. `parameters` lets an optimizer look up its parameters' names. Raises
    `TypeError` for a value that cannot be restored in place.
    """
    if isinstance(value, AttributesOf):
        yield (item := AttributesOnly(name, value))
        item.optional = True
        return
    if accelerator_items.is_accelerator(value):
        for key, part in accelerator_items.parts_of(value).items():
            yield from items_of(f"{name}/{key}", part, parameters)
        return
    if deepspeed.is_engine(value):
        yield from deepspeed.items_of_engine(name, value, parameters)
        return
    _require_supported(name, value)
    if (loader := other_loaders.adapt(name, value)) is not None:
        yield Item(name, loader)
    elif isinstance(value, nn.Module):
        yield Module(name, value)
    elif isinstance(value, torch.optim.Optimizer):
        yield optimizer_item(name, value, parameters)
    elif generator_state(value) is not None:
        yield Generator(name, value)
    elif isinstance(value, torch.Tensor) and not value.is_sparse:
        yield Tensor(name, value)
    elif _is_stateful(value):
        yield (Scheduler if is_scheduler(value) else Item)(name, value)
    elif _holds_stateful(value):
        for key, element in entries_of(value):
            yield from items_of(f"{name}/{key}", element, parameters)
    elif isinstance(value, dict | list):
        yield Container(name, value)
    else:
        raise TypeError(
            f"{name} is of type {type(value).__qualname__}, which cannot be restored in place. "
            f"Keep it in a dict that the script holds on to: progress = {{{name!r}: ...}}, then "
            f"State(progress=progress), and read and write progress[{name!r}] from there on. "
            "Or pass an object with state_dict() and load_state_dict()."
        )


def parameters_in(items: Iterable[Item]) -> dict[int, tuple[str, Any]]:
    """Maps the `id` of each tensor that an optimizer might train in `items` to (name, tensor).

    A tied tensor gets its alphabetically first name in the first item that has it.
    """
    found: dict[int, tuple[str, Any]] = {}
    for item in items:
        for name, tensor in sorted(item.named_tensors(), key=lambda pair: pair[0]):
            found.setdefault(id(tensor), (name, tensor))
    return found


def _require_supported(name: str, value: Any) -> None:
    """Raises `TypeError` if `value` is only a part of a DeepSpeed or Megatron run."""
    parts = list(value.modules()) if isinstance(value, nn.Module) else [value]
    if is_a(value, "MegatronOptimizer"):
        raise TypeError(
            f"{name} is an optimizer of Megatron-Core, whose state_dict may lack its state: use "
            "laststep.megatron.State(model, optimizer)"
        )
    if any(map(deepspeed.needs_its_engine, parts)):
        raise TypeError(
            f"{name} holds a DeepSpeed engine or a part of one: {deepspeed.PASS_THE_ENGINE}"
        )


def _is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def _holds_stateful(value: Any) -> bool:
    return any(
        _is_stateful(element) or generator_state(element) is not None or _holds_stateful(element)
        for _, element in entries_of(value)
    )
