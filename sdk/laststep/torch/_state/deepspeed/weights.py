"""Defines how the model of a DeepSpeed engine is saved and restored.

A weight that several ranks hold is written once. Under ZeRO-3, a rank holds an equal slice of each
flattened parameter, which is how a DTensor is sharded, so it is saved as one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Size, distributed, nn
from torch.distributed.device_mesh import DeviceMesh

from laststep.torch._changes.attributes import SavedElsewhere
from laststep.torch._checkpoint.collector import Collector, Scope, Scopes
from laststep.torch._checkpoint.restorer import Restorer
from laststep.torch._checkpoint.tensors import is_sharded
from laststep.torch._checkpoint.values import decode
from laststep.torch._state.deepspeed import partitions
from laststep.torch._state.items import Module
from laststep_common.formats.tensor_files import UNFLATTENED, is_tensor

_HOOK_STATE = frozenset(
    {
        *("ds_id", "ds_grads_remaining", "applied_pre_backward_ref_cnt", "ds_recompute_parameters"),
        *("ds_inflight_param_registry", "_original_parameters", "_external_params"),
    }
)
"""The attributes that ZeRO-3 sets on each module, to gather and release its parameters."""


class EngineModule(Module):
    """The item for the model inside a DeepSpeed engine, whose keys are those of the bare model."""

    saved_elsewhere = SavedElsewhere(weights=True, names=_HOOK_STATE)

    def __init__(self, name: str, engine: Any) -> None:
        super().__init__(name, engine.module)
        self.engine = engine
        self._meshes: dict[tuple[Any, str], DeviceMesh] = {}

    def entries(self) -> dict[str, Any]:
        """Returns the model's `state_dict`, with a DTensor for each weight that some ranks lack."""
        entries = super().entries()
        # A tied parameter gets one DTensor, so that it is written once.
        parameters = {id(each): each for each in entries.values() if isinstance(each, nn.Parameter)}
        views = {key: self._view(each) for key, each in parameters.items()}
        return {key: views.get(id(value), value) for key, value in entries.items()}

    def save(self, tensors: Collector, scopes: Scopes) -> Any:
        """Returns the model's `state_dict` as JSON data, and adds this rank's share to the save."""
        whole = (each for each in self.value.parameters() if self._replicas(each) is not None)
        saved = super().save(tensors, {**scopes, **dict.fromkeys(map(id, whole), Scope.REPLICATED)})
        for key, value in super().entries().items():
            if hasattr(value, "ds_shape"):
                saved[key] = saved[key] | {UNFLATTENED: list(value.ds_shape)}
        return saved

    def differences(self, saved: Any) -> Iterator[str]:
        """Yields a line for a change to or from ZeRO-3, or else for each weight that differs."""
        was_flat = any(is_tensor(node) and UNFLATTENED in node for node in saved.values())
        if was_flat != any(hasattr(each, "ds_shape") for each in self.value.parameters()):
            before, now = "3" if was_flat else "below 3", int(self.engine.zero_optimization_stage())
            yield f"{self.name}: the ZeRO stage is {before} in the checkpoint, and {now} now"
            return
        yield from super().differences(saved)

    def load(self, saved: Any, tensors: Restorer) -> None:
        """Reads the weights in place, and copies them to the master weights. It is a collective."""
        optimizer = self.engine.optimizer
        is_zero_3 = self.engine.zero_optimization_partition_weights()
        if is_zero_3:  # releases the gathered copies, which would keep their old values
            getattr(optimizer, "parameter_offload", optimizer).partition_all_parameters()
        state = self._bare().state_dict()
        for key, (name, live) in zip(list(state), self.entries().items(), strict=True):
            loaded = decode(saved[name], live, tensors, in_place=is_tensor(saved[name]))
            if not is_sharded(loaded):
                state[key] = loaded
        tensors.read()
        # Copies nothing that was read in place, but runs the module's own loading code.
        self._bare().load_state_dict(state)
        if partitions.inner_optimizers(self.engine) and hasattr(optimizer, "refresh_fp32_params"):
            # After a load of the weights alone, the next update would bring the old ones back.
            optimizer.refresh_fp32_params()
        if is_zero_3 and hasattr(optimizer, "checkpoint_event_epilogue"):
            optimizer.checkpoint_event_epilogue()

    def _replicas(self, parameter: Any) -> Any:
        """Returns the process group whose ranks hold the same parameter, or `None` if none do."""
        if hasattr(parameter, "ds_optim_param"):  # a base weight that OptimizedLinear has sharded
            return None
        if not getattr(parameter, "allreduce", True):  # an expert's
            return self.engine.expert_data_parallel_group[parameter.group_name]
        return self.engine.seq_data_parallel_group

    def _view(self, parameter: Any) -> Any:
        """Returns a DTensor on a parameter's memory, or the parameter itself if it needs none."""
        is_partitioned = hasattr(parameter, "ds_tensor")
        group = parameter.ds_process_group if is_partitioned else self._replicas(parameter)
        if not is_partitioned and (group is None or group.size() == distributed.get_world_size()):
            return parameter
        from torch.distributed.tensor import DTensor, Replicate, Shard

        if is_partitioned:
            padded, count = parameter.ds_tensor.detach(), parameter.ds_numel
            local = padded[: max(0, count - group.rank() * len(padded))]
            placement, shape, stride = Shard(0), Size([count]), (1,)
        else:
            local = parameter.detach()
            placement, shape, stride = Replicate(), local.shape, local.stride()  # type: ignore[assignment]
        if (key := (group, local.device.type)) not in self._meshes:
            self._meshes[key] = DeviceMesh.from_group(*key)
        view = DTensor.from_local(local, self._meshes[key], [placement], shape=shape, stride=stride)
        return nn.Parameter(view, parameter.requires_grad)
