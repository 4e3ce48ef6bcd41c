"""Converts a sharded state dict of Megatron-Core to a flat state dict for DCP, and back.

It takes the steps of `dist_checkpointing.save` and `load`, without their collectives and files.
"""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing import dict_utils, mapping, state_dict_utils, utils
from megatron.core.dist_checkpointing.strategies import checkpointable

COMMON = "common"
"""The key of all that is not sharded, which Megatron keeps in `common.pt`."""


def for_saving(sharded: dict[str, Any]) -> dict[str, Any]:
    """Returns the shards by their keys. Replicas are kept, so that DCP shares the writing out."""
    utils.force_all_tensors_to_non_fp8(sharded)
    shards, common = state_dict_utils.save_preprocess(sharded, validate_access_integrity=False)
    objects = {each.unique_key: _dump(each.data) for each in _all(shards, mapping.ShardedObject)}
    return _tensors(shards, {}) | objects | {COMMON: _dump(common)}


class Request:
    """A sharded state dict that is to be loaded.

    `saved_shapes` has the checkpoint's shape of each tensor. It may differ from the model's for a
    tensor that allows it, such as an embedding whose padding depends on the tensor-parallel size.
    """

    def __init__(self, sharded: dict[str, Any], saved_shapes: Mapping[str, Sequence[int]]) -> None:
        utils.force_all_tensors_to_non_fp8(sharded)
        sharded, self._local, self._factories = state_dict_utils.load_preprocess(sharded)
        self._shards = utils.extract_sharded_base(sharded)[0]
        keys = [each.unique_key for each in _all(self._shards, mapping.ShardedObject)]
        self.targets = _tensors(self._shards, saved_shapes) | dict.fromkeys([*keys, COMMON], b"")
        """The flat state dict for DCP to fill."""

    def result(self, loaded: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what `dist_checkpointing.load` would, from `targets` as DCP has filled it."""
        read: dict[Any, torch.Tensor] = {}

        def value_of(shard: Any) -> Any:
            if isinstance(shard, mapping.ShardedObject):
                return _parse(loaded[shard.unique_key])
            # Of a rank's replicas of one shard, such as tied embeddings, only the first was read.
            first = read.setdefault((shard.key, tuple(shard.global_offset)), shard.data)
            return shard.data if first is shard.data else shard.data.detach().copy_(first.detach())

        values = dict_utils.dict_list_map_outplace(value_of, self._shards)
        state = dict_utils.merge(dict_utils.merge(_parse(loaded[COMMON]), self._local), values)
        merged: dict[str, Any] = mapping.apply_factory_merges(state, self._factories)
        return merged


def _tensors(shards: Any, saved_shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Returns, for each tensor's key, an object through which DCP reaches this rank's shards."""
    found: dict[str, dict[tuple[int, ...], Any]] = {}
    for shard in _all(shards, mapping.ShardedTensor):
        if not shard.data.numel():
            continue
        data = shard.data.detach()[(None,) * shard.prepend_axis_num]
        shape = tuple(shard.global_shape)
        if shard.allow_shape_mismatch and tuple(saved_shapes.get(shard.key, shape)) != shape:
            shape = tuple(saved_shapes[shard.key])
            data.zero_()  # for the padding that the checkpoint lacks
        whole_axes = dataclasses.replace(
            shard,
            data=data,
            local_shape=tuple(data.shape),
            global_shape=shape,
            prepend_axis_num=0,
            axis_fragmentations=None,
        )
        wrapped = checkpointable.CheckpointableShardedTensor.from_sh_ten(whole_axes)
        found.setdefault(shard.key, {}).setdefault(tuple(shard.global_offset), wrapped)
    return {key: checkpointable.LocalShardsContainer([*own.values()]) for key, own in found.items()}


def _all(shards: Any, kind: type) -> list[Any]:
    return [each for each in dict_utils.nested_values(shards) if isinstance(each, kind)]


def _dump(value: Any) -> bytes:
    """Returns a value as bytes, which DCP does not look into, so its structure may change."""
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def _parse(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
