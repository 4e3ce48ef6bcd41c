"""Lists the attributes that can be reached from an item, which is where a loop keeps state.

The walk follows submodules, the script's own objects, and containers of those. It does not enter
other libraries' objects, such as loggers and process groups, whose attributes are not safe to set.
"""

from __future__ import annotations

import argparse
import functools
import sys
import sysconfig
import types
import weakref
from collections import deque
from collections.abc import Container, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from laststep.torch._changes.digests import SCALARS, SEQUENCES, generator_state, has_data
from laststep.torch._checkpoint.tensors import CODES, is_sharded

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
_OPTIMIZER_INTERNALS = frozenset({"defaults", "state", "param_groups", "step", "zero_grad"})
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_NEVER_ENTERED = (
    *("Dataset", "DataLoader", "Loader", "Sampler", "ZeroRedundancyOptimizer"),
    *("Trainer", "Strategy", "Accelerator", "AcceleratorState", "GradientState", "PartialState"),
)
_PLAIN_BASES = frozenset({"builtins", "abc", "typing"})
_REPEATED_HOOK = "make_inputs_require_grads"
_DEEPEST = 12
_MAX_ELEMENTS = 10_000


class Slot(NamedTuple):
    """One attribute of an object, or one element of a container, with its present value."""

    owner: str
    """The path of the object that has this attribute or element. The root's path is empty."""
    key: str | int
    value: Any


class ObjectGraph:
    """A snapshot of the attributes and elements that can be reached from `root`, by dotted path.

    The walk stops at objects whose `id` is in `others`, and skips attributes named in `ignore`.
    Wrappers such as DDP add nothing to a path, so paths stay the same when wrappers change.
    """

    def __init__(self, root: Any, others: Container[int] = (), ignore: Container[str] = ()) -> None:
        self.slots: dict[str, Slot] = {}
        self.owners: dict[str, Any] = {}
        """Every parameter, and every object or container whose content is listed, by its path."""
        self.weights: dict[str, Slot] = {}
        """The parameters and persistent buffers that the `state_dict` of `root` normally has."""
        self.reached: set[int] = {id(root)}
        """The `id` of every object found from `root`, whether or not its content is listed."""
        self._others, self._ignore = others, ignore
        self._entered: set[int] = set()
        if _is_long_data(root):
            self.owners[""] = root
        else:
            self._enter("", root, 0)

    def _enter(self, path: str, owner: Any, depth: int) -> None:
        """Adds the object `owner` to the snapshot under `path`, with its attributes or elements."""
        owner = unwrap(owner) if isinstance(owner, nn.Module) else owner
        if id(owner) in self._entered:
            return
        self._entered.add(id(owner))
        self.reached.add(id(owner))
        self.owners[path] = owner
        if isinstance(owner, nn.Module):
            self._enter_module(path, owner, depth)
        for key, value in fields(owner):
            if key not in self._ignore:
                self._add(path, owner, key, value, depth)

    def _enter_module(self, path: str, module: nn.Module, depth: int) -> None:
        """Adds a module's parameters, buffers, forward hooks and submodules to the snapshot."""
        # Only a submodule is at the root's depth. Any other module is an attribute, saved whole.
        weights = self.slots if depth else self.weights
        for key, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in self._entered:
                self._entered.add(id(parameter))
                self.reached.add(id(parameter))
                name = join(path, key)
                self.owners[name], weights[name] = parameter, Slot(path, key, parameter)
                flag = Slot(name, "requires_grad", parameter.requires_grad)
                self.slots[f"{name}.requires_grad"] = flag
        for key, buffer in module._buffers.items():
            lasting = key not in module._non_persistent_buffers_set
            (weights if lasting else self.slots)[join(path, key)] = Slot(path, key, buffer)
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        # Transformers adds one more whenever it turns gradient checkpointing on, as TRL does in
        # each step.
        hooks = [each for each in hooks if getattr(each, "__name__", "") != _REPEATED_HOOK]
        # The hooks of FSDP and tensor parallelism come and go with the layout.
        if hooks := [each for each in hooks if _package_of(each) != "torch"]:
            # Hooks that a library puts on its own modules are private, like its attributes.
            library = None if is_script_module(type(module).__module__) else _package_of(module)
            private = all(_package_of(each) == library for each in hooks)
            key = "_forward hooks" if private else "forward hooks"
            self.slots[join(path, key)] = Slot(path, key, hooks)
        for key, child in module._modules.items():
            if child is not None and key not in self._ignore:
                self.slots[join(path, key)] = Slot(path, key, type(unwrap(child)))
                self._enter(join(path, key), child, depth)

    def _add(self, path: str, owner: Any, key: str | int, value: Any, depth: int) -> None:
        """Adds the attribute or element `key` of `owner`, which is at `path`, to the snapshot.

        If `value` is an object that may hold training state, its own content is added too.
        """
        name = join(path, key)
        if type(value) in weakref.ProxyTypes:
            return  # even isinstance() raises once its object is gone
        if type(value) not in SCALARS:
            self.reached.add(id(value))
            if id(value) in self._others or id(value) in self._entered:
                return
            is_container = isinstance(value, dict | list | tuple)
            if depth < _DEEPEST and (
                # The item's own dicts are entered, so that each of their values has a path.
                (isinstance(value, dict) and isinstance(self.owners[""], dict | list))
                or (is_container and not is_data(value))
                or _may_enter(value, owner)
            ):
                if not is_container or len(value) <= _MAX_ELEMENTS:
                    self._enter(name, value, depth + 1)
                if is_container and is_data(value):
                    return
        self.slots[name] = Slot(path, key, value)


def join(path: str, key: str | int) -> str:
    """Returns the path of the attribute or element `key` of the object at `path`."""
    return f"{path}.{key}" if path else str(key)


def unwrap(module: nn.Module) -> nn.Module:
    """Returns the module inside the wrappers of DDP, FSDP1, `torch.compile` and checkpointing."""
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif inner := [module._modules[key] for key in _WRAPPED if key in module._modules]:
            module = inner[0] if inner[0] is not None else nn.Identity()
        else:
            return module


def assign(owner: Any, key: str | int, value: Any) -> None:
    """Sets an attribute of an object, or an element of a dict or list."""
    if isinstance(owner, dict | list):
        owner[key] = value  # type: ignore[index]
    elif isinstance(owner, nn.Module | torch.Tensor) or not hasattr(owner, "__dict__"):
        setattr(owner, str(key), value)
    else:
        vars(owner)[key] = value  # past the checks of frozen dataclasses


def is_data(value: Any, depth: int = 0) -> bool:
    """Returns whether `value` can be saved without pickle.

    That is true of scalars, paths, most tensors and NumPy arrays, and containers of those.
    """
    if type(value) in weakref.ProxyTypes:
        return False
    if type(value) in SCALARS or isinstance(value, PurePath | torch.dtype | torch.device):
        return True
    if isinstance(value, torch.Tensor):
        pending = is_sharded(value) and any(each.is_partial() for each in value.placements)  # type: ignore[attr-defined]
        dense = value._values() if value.layout == torch.sparse_coo else value
        return value.dtype in CODES and has_data(dense) and not pending
    if isinstance(value, (dict, *SEQUENCES)):
        elements = [*value, *value.values()] if isinstance(value, dict) else value
        if SCALARS.issuperset(map(type, elements)):
            return True
        return depth < _DEEPEST and all(is_data(each, depth + 1) for each in elements)
    numpy = sys.modules.get("numpy")
    is_array = numpy and isinstance(value, numpy.ndarray | numpy.generic)
    return bool(is_array) and value.dtype.kind in "biufcSU"


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Yields the tensors in nested dicts and sequences."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple | deque):
        for element in value.values() if isinstance(value, Mapping) else value:
            if type(element) not in SCALARS:
                yield from tensors_in(element)


def _is_long_data(value: Any) -> bool:
    """Returns whether `value` is a list or dict of plain data too long to track by element."""
    return isinstance(value, dict | list) and len(value) > _MAX_ELEMENTS and is_data(value)


def fields(owner: Any) -> Iterator[tuple[str | int, Any]]:
    """Yields the (key, value) pairs of a container, or the (name, value) pairs of an object.

    PyTorch's internal attributes are left out.
    """
    if isinstance(owner, dict):
        yield from (pair for pair in list(owner.items()) if type(pair[0]) in (str, int))
        return
    if isinstance(owner, list | tuple):
        yield from enumerate(owner)
        return
    kind: type = type(owner)
    hidden, hides_private = _hidden_fields(kind)
    for key, value in list(getattr(owner, "__dict__", {}).items()):
        is_hidden = key in hidden or key.startswith("_" if hides_private else "__")
        if not (is_hidden or _views_flat_parameter(value)):
            yield key, value
    for key in _slot_names(kind):
        if hasattr(owner, key):
            yield key, getattr(owner, key)


def _views_flat_parameter(value: Any) -> bool:
    """Returns whether `value` is what FSDP1 leaves in a module in the place of a parameter."""
    return issubclass(type(value), torch.Tensor) and hasattr(value._base, "_is_flat_param")


@functools.cache
def _hidden_fields(kind: type) -> tuple[frozenset[str], bool]:
    """Returns which attributes of a class are PyTorch's internals, and so are not to be saved.

    The result is a set of names, and whether every name with a leading underscore is internal too.
    """
    is_torchs = all(_package(base.__module__) in ("torch", *_PLAIN_BASES) for base in kind.__mro__)
    if issubclass(kind, nn.Module):
        return _MODULE_INTERNALS | {"_is_fsdp_managed_module", "_fsdp_use_orig_params"}, is_torchs
    if issubclass(kind, Optimizer):
        hooks = ("step", "state_dict", "load_state_dict")
        names = {f"_optimizer_{each}_{when}_hooks" for each in hooks for when in ("pre", "post")}
        if any(_package(base.__module__) == "bitsandbytes" for base in kind.__mro__):
            names |= {"initialized", "mng", "page_mng", "name2qmap"}  # each process's own set-up
        return _OPTIMIZER_INTERNALS | names | {"_zero_grad_profile_name"}, False
    return frozenset(), False


@functools.cache
def _slot_names(kind: type) -> tuple[str, ...]:
    """Returns the names in the `__slots__` of a class and of its bases."""
    elements = (each for base in kind.__mro__ for each in vars(base).items())
    return tuple(
        key
        for key, value in elements
        if isinstance(value, types.MemberDescriptorType) and not key.startswith("__")
    )


def _may_enter(value: Any, holder: Any) -> bool:
    """Returns whether the attributes of the object `value` should be tracked and saved too.

    `holder` is the object or container in which `value` was found.
    """
    if isinstance(value, type) or generator_state(value) is not None:
        return False
    kind: type = type(value)
    return _may_enter_type(kind, _package(type(holder).__module__))


@functools.cache
def _may_enter_type(kind: type, holders_package: str) -> bool:
    """Returns whether the attributes of a class's instances are safe to save and restore.

    They are for modules, optimizers, namespaces, classes with `load_state_dict`, the script's own
    classes, and those from `holders_package`, the package of the object that refers to the
    instance. They never are for datasets, loaders and trainers.
    """
    if issubclass(kind, torch.Tensor) or any(b.__name__ in _NEVER_ENTERED for b in kind.__mro__):
        return False
    known = nn.Module, Optimizer, LRScheduler, types.SimpleNamespace, argparse.Namespace
    if issubclass(kind, known) or hasattr(kind, "load_state_dict"):
        return True
    trusted = {holders_package} - {"torch", *_PLAIN_BASES}
    bases = [base for base in kind.__mro__ if base.__module__ not in _PLAIN_BASES]
    return bool(bases) and all(
        _package(base.__module__) in trusted or is_script_module(base.__module__) for base in bases
    )


@functools.cache
def is_script_module(module: str) -> bool:
    """Returns whether a Python module is the script's own, and not an installed library's."""
    if module == "__main__":
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or _package(module) in ("laststep", "laststep_common"):
        return False
    path = Path(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not is_installed and not path.is_relative_to(sysconfig.get_path("stdlib"))


def _package_of(value: Any) -> str:
    return _package(getattr(value, "__module__", None))


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
