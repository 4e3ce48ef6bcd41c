"""Finds a model's DistributedDataParallel wrappers, and saves and restores their own state."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from laststep._resume_check import findings
from laststep.errors import UsageError
from laststep.torch._checkpoint.collector import Scope
from laststep.torch._checkpoint.tensors import is_sharded
from laststep.torch._introspection.heap import instances
from laststep.torch._parallel.ddp_buckets import (
    can_replay,
    gradient_order,
    order_matters,
    rebuilds_buckets,
    reduced_count,
    replay_order,
)

_LARGE_BUFFER = 1 << 20
_NEEDED = (
    "_comm_hooks",
    "find_unused_parameters",
    "logger",
    "mixed_precision",
    "modules_buffers",
    "parameters_to_ignore",
    "process_group",
    "require_forward_param_sync",
    "static_graph",
)
_NEEDED_TO_REGROUP = (
    "_get_ddp_logging_data",
    "logger.set_runtime_stats_and_log",
    "reducer._autograd_hook",
    "reducer._reset_state",
    "reducer.prepare_for_backward",
    "reducer.prepare_for_forward",
)


class DdpWrappers:
    """Finds the DistributedDataParallel wrappers of a State's modules, and saves their state.

    A wrapper is found even if the State was given only the module inside it. The class tells a save
    which tensors are equal on all ranks, and restores the order of DDP's gradient buckets.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._wrappers = _find_wrappers(modules)
        self._orders: dict[str, list[int]] = {}
        """The order of gradient buckets in each DDP wrapper, once it is restored or final."""
        self._diverged: set[int] = set()
        """The `id` of each parameter that the ranks train without DDP reducing its gradient."""
        self._frozen = {id(each) for w in self.wrappers for each in _not_reduced(w)}

    @property
    def wrappers(self) -> list[Any]:
        """The `DistributedDataParallel` objects that have been found."""
        return list(self._wrappers.values())

    def find_late_wrappers(self) -> None:
        """Finds the wrappers of a script that wraps its model after `join`.

        Raises `UsageError` if a resume would then add the gradients in another order.
        """
        wrapped = _owners(self.wrappers)
        parameters = (each for module in self._modules.values() for each in module.parameters())
        if self._wrappers and all(id(p) in wrapped or not p.requires_grad for p in parameters):
            return  # which spares a search of the heap
        found = _find_wrappers(self._modules)
        late = {key: each for key, each in found.items() if key not in self._wrappers}
        self._wrappers |= late
        self._frozen |= {id(each) for wrapper in late.values() for each in _not_reduced(wrapper)}
        # Composable replicate() makes its wrapper in the first forward pass, in any case.
        own = [each for each in late.values() if not isinstance(each.module, nn.ParameterList)]
        if any(rebuilds_buckets(each) and order_matters(each) for each in own):
            raise UsageError(
                "the model was wrapped in DistributedDataParallel after laststep.join(), too late "
                "to restore the order of its gradients: wrap it before join()"
            )

    def hook_states(self) -> dict[str, Any]:
        """Returns the state of each communication hook that has one, such as PowerSGD's."""
        return {
            f"{key}/hook": state
            for key, wrapper in self._wrappers.items()
            for _, state in wrapper._comm_hooks
            if state is not None and not isinstance(state, distributed.ProcessGroup)
        }

    def scopes(self, world_size: int) -> dict[int, Scope]:
        """Returns which tensors DDP keeps equal on all ranks, so that a save writes them once.

        The result maps a tensor's `id` to a `Scope`. The ranks share the writing of parameters, and
        rank 0 writes large buffers. Each rank saves its own copy of a tensor that is not listed.
        """
        scopes = {}
        for wrapper in self._wrappers.values():
            hooks = [getattr(hook, "__name__", "") for hook, _ in wrapper._comm_hooks]
            if wrapper.process_group.size() != world_size or "post_localSGD_hook" in hooks:
                continue
            for name, parameter in wrapper.module.named_parameters():
                # DDP never reduces a parameter that was frozen when it was built, so one that the
                # script has trained since has gone its own way on each rank.
                if id(parameter) in self._frozen and parameter.requires_grad:
                    self._diverged.add(id(parameter))
                if name not in wrapper.parameters_to_ignore and id(parameter) not in self._diverged:
                    scopes[id(parameter)] = Scope.REPLICATED
            if wrapper.modules_buffers and broadcasts_buffers(wrapper):
                # Buffers drift apart during a step, and rank 0's replace them at the next. Small
                # ones are kept for each rank even so: an evaluation may come in between.
                for name, buffer in wrapper.module.named_buffers():
                    if buffer.nbytes >= _LARGE_BUFFER and name not in wrapper.parameters_to_ignore:
                        scopes[id(buffer)] = Scope.FIRST
        return scopes

    def describe(self) -> dict[str, Any]:
        """Returns the internal state of each DDP wrapper as JSON data, for a checkpoint.

        That is mainly the order of its gradient buckets, and whether its next forward pass
        broadcasts buffers.
        """
        described = {}
        for key, wrapper in self._wrappers.items():
            order = self._orders.get(key) or gradient_order(wrapper)
            # DDP rebuilds its buckets once, and a rescue asks for their order after every step.
            if vars(wrapper).get("_has_rebuilt_buckets") and not wrapper.static_graph:
                self._orders[key] = order
            parameters = enumerate(wrapper.module.parameters() if self._diverged else ())
            described[key] = {
                "order": [] if wrapper.static_graph else order,
                "static_order": order if wrapper.static_graph else [],
                "static_begun": vars(wrapper).get("_static_graph_delay_allreduce_enqueued", False),
                "sync_buffers": wrapper.require_forward_param_sync,
                "diverged": [index for index, each in parameters if id(each) in self._diverged],
            }
        return described

    def restore(self, saved: Mapping[str, Any], step: int = 0) -> None:
        """Restores each DDP wrapper's bucket order and other internal state from a checkpoint.

        `saved` is what `describe` returned at `step`. All ranks of a wrapper must call this
        together. It runs DDP's communication hooks, so load their state afterwards.
        """
        for key, described in saved.items():
            if (wrapper := self._wrappers.get(key)) is None:
                continue
            wrapper.require_forward_param_sync = described["sync_buffers"]
            parameters = list(wrapper.module.parameters())
            self._diverged |= {id(parameters[index]) for index in described.get("diverged", ())}
            order = (
                described.get("static_order", []) if wrapper.static_graph else described["order"]
            )
            if order and can_replay(wrapper, order):
                replay_order(wrapper, order)
                self._orders[key] = order
            elif order_matters(wrapper) and (described["order"] or described.get("static_begun")):
                findings.note_difference(
                    key.partition("/")[0],
                    step,
                    "DistributedDataParallel adds the gradients of the next steps in another "
                    "order than before, so they round differently",
                )


def _not_reduced(wrapper: Any) -> list[Any]:
    """Returns the parameters that DDP does not reduce, as they were frozen when it was built."""
    parameters = list(wrapper.module.parameters())
    reduced = len(parameters) if wrapper.logger is None else reduced_count(wrapper)
    frozen = [each for each in parameters if not each.requires_grad]
    ignored = len(wrapper.parameters_to_ignore)
    # If the counts disagree, some have been unfrozen since, and there is no telling which.
    return frozen if len(parameters) - len(frozen) <= reduced + ignored else parameters


def broadcasts_buffers(wrapper: Any) -> bool:
    """Returns whether a DDP wrapper copies rank 0's buffers to all ranks in each forward pass."""
    settings = vars(wrapper)
    wanted = settings.get("forward_sync_buffers", settings.get("broadcast_buffers"))
    return bool(wanted) and "buffer_hook" not in settings


def _find_wrappers(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Returns the DDP wrappers around `modules`, under keys that are the same on all ranks.

    A key is the item's name and the index of its first parameter in that wrapper.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        return {}
    parameters = [
        (f"{item}/{i}", parameter)
        for item, module in modules.items()
        for i, parameter in enumerate(module.parameters())
        if not is_sharded(parameter)
    ]
    owners = _owners(inner for module in modules.values() for inner in module.modules())
    if any(id(parameter) not in owners for _, parameter in parameters):
        # Nothing leads from a module to its wrapper, and scripts often keep the two apart.
        owners = _owners(instances((DistributedDataParallel,), modules.values())) | owners
    found: dict[int, tuple[str, Any]] = {}
    for key, parameter in parameters:
        if wrapper := owners.get(id(parameter)):
            found.setdefault(id(wrapper), (key, wrapper))
    for _, wrapper in found.values():
        _require_internals(wrapper)
        if (
            wrapper.mixed_precision is not None
            and rebuilds_buckets(wrapper)
            and order_matters(wrapper)
        ):
            raise UsageError(
                "the order in which DDP adds gradients cannot be restored with its mixed_precision "
                "argument: use torch.autocast, or pass find_unused_parameters=True"
            )
    return dict(found.values())


def _require_internals(wrapper: Any) -> None:
    """Raises `RuntimeError` if a wrapper lacks a private attribute that a resume needs."""
    # PyTorch promises none of these, and most would first be missed during a save or a resume.
    missing = [name for name in _NEEDED if not _has(wrapper, name)]
    if not missing and rebuilds_buckets(wrapper):
        missing = [name for name in _NEEDED_TO_REGROUP if not _has(wrapper, name)]
    if missing:
        raise RuntimeError(
            f"DistributedDataParallel in PyTorch {torch.__version__} lacks {', '.join(missing)}, "
            "which laststep needs to resume it: upgrade laststep, or use an earlier PyTorch"
        )


def _has(wrapper: Any, path: str) -> bool:
    """Returns whether an object has the attribute at a dotted path."""
    try:
        operator.attrgetter(path)(wrapper)
    except AttributeError:
        return False
    return True


def _owners(candidates: Iterable[Any]) -> dict[int, Any]:
    """Maps the `id` of each parameter to the DDP wrapper among `candidates` that holds it."""
    return {
        id(parameter): candidate
        for candidate in candidates
        if issubclass(type(candidate), DistributedDataParallel) and "reducer" in vars(candidate)
        for parameter in candidate.module.parameters()
    }
