"""Finds a rank's shards in a model under `FullyShardedDataParallel`, with no collective.

Each wrapper joins its parameters into one *flat parameter*, and cuts that into equal ranges. Its
public `state_dict` types either gather those or exchange their metadata, so this module reads the
flat parameters themselves.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed, nn
from torch.utils.weak import WeakIdKeyDictionary

from laststep.torch._checkpoint.flat_ranges import FlatRange, mark
from laststep.torch._introspection.heap import instances
from laststep_common.formats.shard_index import Sharding

_WRAPPED = "_fsdp_wrapped_module"

_ranges: Any = WeakIdKeyDictionary()
"""The range that this rank holds of each parameter that `Units.shards` has seen."""


def range_of(parameter: Any) -> FlatRange | None:
    """Returns which range of a parameter this rank holds, or `None` if it is not under FSDP1."""
    return _ranges.get(parameter) if is_flattened(parameter) else None


def is_flat_key(key: str) -> bool:
    """Returns whether a key is a flat parameter's, which exists without `use_orig_params`."""
    return key.rpartition(".")[2] == "_flat_param"


def is_flattened(parameter: Any) -> bool:
    """Returns whether FSDP1 manages a parameter."""
    return bool(vars(parameter).get("_fsdp_flattened"))


class Units:
    """The FSDP1 wrappers that manage a module's parameters, of which a module may have none.

    A wrapper is found even if it is around the module.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._outer: list[Any] = []

    def wrappers(self) -> list[Any]:
        """Returns the wrappers that have parameters."""
        if (kind := _wrapper_class()) is None:
            return []
        parts = list(self._module.modules())
        found = [each for each in parts if isinstance(each, kind) and each._handle] + self._outer
        known = {id(each) for wrapper in found for each in _parameters(wrapper)}
        own = (each for part in parts for each in part._parameters.values() if each is not None)
        if lacking := {id(each) for each in own if is_flattened(each)} - known:
            # Nothing leads from a module to the wrapper around it.
            others = [each for each in instances((kind,), [self._module]) if _is_built(each)]
            outer = [w for w in others if not lacking.isdisjoint(map(id, _parameters(w)))]
            self._outer, found = self._outer + outer, found + outer
        return found

    def shards(self, root: nn.Module) -> dict[str, torch.Tensor]:
        """Returns this rank's range of each original parameter, by its path from `root`."""
        by_module: dict[int, dict[str, torch.Tensor]] = {}
        for wrapper in self.wrappers():
            for module, name, shard in _shards(wrapper):
                by_module.setdefault(id(module), {})[name] = shard
        modules = root.named_modules(remove_duplicate=False) if by_module else ()
        return {
            f"{path}.{name}".removeprefix("."): shard
            for path, module in modules
            for name, shard in by_module.get(id(module), {}).items()
        }

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Takes the inner wrappers out of the module for a block, since their hooks communicate."""
        kind = _wrapper_class()
        places = [
            (parent._modules, key, child)
            for parent in (self._module.modules() if kind else ())
            for key, child in parent._modules.items()
            if isinstance(child, kind)
        ]
        try:
            for children, key, wrapper in places:
                children[key] = wrapper._modules[_WRAPPED]
            yield
        finally:
            for children, key, wrapper in places:
                children[key] = wrapper

    def drop_gathered_weights(self) -> None:
        """Makes the next forward pass gather the shards, even after one with no backward pass."""
        for wrapper in self.wrappers():
            handle = wrapper._handle
            if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard"):
                handle._prefetched = False
                if not handle.needs_unshard():
                    handle.reshard(True)

    def holds_unreduced_gradients(self) -> bool:
        """Returns whether a backward pass under `no_sync()` was the last that has run."""
        flats = [w._handle.flat_param for w in self.wrappers() if w._handle.uses_sharded_strategy]
        return any(each.grad is not None and each.grad.shape != each.shape for each in flats)


def groups_of(wrapper: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the ranks across which a wrapper shards, and those that hold this rank's shard."""
    own, ranks = (distributed.get_rank(),), _ranks(wrapper.process_group)
    across_nodes = vars(wrapper).get("_inter_node_pg")
    if wrapper._handle.uses_sharded_strategy:
        return ranks, own if across_nodes is None else _ranks(across_nodes)
    return own, ranks


def _ranks(group: Any) -> tuple[int, ...]:
    return tuple(distributed.get_process_group_ranks(group))


def _wrapper_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)


def _is_built(wrapper: Any) -> bool:
    return vars(wrapper).get("_handle") is not None


def _parameters(wrapper: Any) -> list[Any]:
    flat = wrapper._handle.flat_param
    return [flat, *(flat._params or ()), *(flat._shared_params or ())]


def _shards(wrapper: Any) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """Yields the module, the name and this rank's range of each of a wrapper's parameters."""
    flat, rank = wrapper._handle.flat_param, distributed.get_rank()
    sharded_over, replicas = groups_of(wrapper)
    # The other ranks' groups are taken to be like this one's. A reader does not depend on that.
    grid = tuple(replica + each - rank for replica in replicas for each in sharded_over)
    sharding = Sharding((len(replicas), len(sharded_over)), grid, ((1, 0),))
    length = flat._sharded_size.numel()
    first, total = sharded_over.index(rank) * length, len(sharded_over) * length

    def part(shape: Any, strides: Any, offset: int) -> FlatRange:
        start, stop = max(first, offset), min(first + length, offset + shape.numel())
        at, count = (start - offset, stop - start) if start < stop else (0, 0)
        holder = sharded_over[min(offset, total - 1) // length]
        return FlatRange(
            tuple(shape), strides, at, count, offset, total, sharding, replicas, holder
        )

    _ranges[flat] = part(flat._unpadded_unsharded_size, (1,), 0)
    local = flat if flat.numel() == length else flat._local_shard
    offsets = [start for start, _ in wrapper._handle._get_flat_param_offsets()]
    offsets = [each for each, pads in zip(offsets, flat._is_padding_mask, strict=True) if not pads]
    shards = {}
    for index, (name, module, _) in enumerate(flat._param_infos):
        own = part(flat._shapes[index], _strides(flat, index), offsets[index])
        original = flat._params[index] if flat._params else None
        if original is not None:
            _ranges[original] = own
        # If a script has given a parameter new memory, FSDP copies that in at the next pass.
        if original is not None and original.numel() == own.count:
            shard = mark(original, own)
        else:
            shard = mark(local, own, own.offset + own.start - first if own.count else 0)
        shards[id(module), name] = shard
        yield module, name, shard
    for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
        yield module, name, shards[id(first_module), first_name]


def _strides(flat: Any, index: int) -> tuple[int, ...]:
    """Returns the strides with which one of the original parameters lies in the flat parameter."""
    if not flat._contiguities[index]:  # as with channels_last
        return tuple(flat._strides[index])
    shape = flat._shapes[index]
    return tuple(shape[axis + 1 :].numel() for axis in range(len(shape)))
