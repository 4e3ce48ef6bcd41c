"""How each kind of item is saved, compared with a checkpoint, and restored."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from laststep.torch._changes.attributes import Attributes, SavedElsewhere
from laststep.torch._changes.digests import generator_state, set_generator_state
from laststep.torch._changes.object_graph import is_data, tensors_in, unwrap
from laststep.torch._changes.schedules import is_scheduler
from laststep.torch._checkpoint.collector import Collector, Scope, Scopes
from laststep.torch._checkpoint.restorer import Restorer
from laststep.torch._checkpoint.tensors import CODES, TYPES, fits
from laststep.torch._checkpoint.values import NotSaved, decode, encode
from laststep_common.formats.tensor_files import DTYPES, is_tensor

_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module)\.")


class AttributesOf:
    """An item that saves only what the `state_dict` of `value` leaves out and the run changed.

    It is for the adapter of a framework that saves the `state_dict` itself. Load its State after
    the framework's own load and before `Hyperparameters.apply_edits`. Such an item may be missing
    from the checkpoint or from the State. Attributes named in `ignore` are left out at any depth.
    """

    def __init__(self, value: Any, ignore: Iterable[str] = ()) -> None:
        self.value = value
        self.covered = SavedElsewhere(
            weights=True, edits=is_scheduler(value), names=frozenset(ignore)
        )
        self.attributes: Attributes | None = None

    def on_join(self, name: str, others: Iterable[Any] = ()) -> None:
        """Take `value` as the script built it now, rather than at the `on_join` of its State.

        `name` is its name in that State, and `others` are objects that are saved apart from it.
        """
        self.attributes = Attributes(name, self.value, {*map(id, others)}, self.covered)
        self.attributes.record_as_built(Collector(0, 1))


class Item:
    """Anything with `state_dict` and `load_state_dict`."""

    kind = "object"
    precedence = 2
    """A tensor that several items hold belongs to the one for which this is lowest."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value
        self.optional = False
        """The script did not name it, so a checkpoint need not have it, nor the next script."""

    def record_as_built(self) -> None:
        """Take the item's present condition as what the script built."""

    def metadata(self) -> dict[str, Any]:
        """Return what `add_missing_parts` will need to know."""
        return {}

    def add_missing_parts(self, saved: Any, metadata: Mapping[str, Any]) -> None:
        """Add the parts that the run had added to the item, so that `saved` fits it."""

    def tensors(self) -> Iterable[Any]:
        """Return tensors that a load has to restore, always in the same order."""
        return tensors_in(self.value.state_dict())

    def named_tensors(self) -> Iterable[tuple[str, Any]]:
        """What an optimizer may be training."""
        return ()

    def save(self, tensors: Collector, scopes: Scopes) -> Any:
        return encode(self.value.state_dict(), self.name, tensors)

    def differences(self, saved: Any) -> Iterator[str]:
        return iter(())

    def load(self, saved: Any, tensors: Restorer) -> None:
        state = decode(saved, self.value.state_dict(), tensors, fill_tensors=True)
        tensors.read()
        self.value.load_state_dict(state)


class Scheduler(Item):
    """Its `state_dict` is all of its attributes, which may be functions and other schedulers."""

    def save(self, tensors: Collector, scopes: Scopes) -> Any:
        return encode(_only_data(self.value.state_dict()), self.name, tensors)

    def metadata(self) -> dict[str, Any]:
        return {"class": type(self.value).__name__}

    def add_missing_parts(self, saved: Any, metadata: Mapping[str, Any]) -> None:
        self._replaced = metadata.get("class") not in (None, type(self.value).__name__)

    def load(self, saved: Any, tensors: Restorer) -> None:
        if not self._replaced:  # `Hyperparameters` brings another kind to the run's step
            super().load(saved, tensors)


class AttributesOnly(Item):
    """An `AttributesOf`, which has no value of its own to save."""

    kind = "attributes"

    def tensors(self) -> Iterable[Any]:
        return ()

    def save(self, tensors: Collector, scopes: Scopes) -> Any:
        return None

    def load(self, saved: Any, tensors: Restorer) -> None:
        pass


class Container(Item):
    kind = "container"

    def named_tensors(self) -> Iterable[tuple[str, Any]]:
        return _tensors_in(self.name, self.value)

    def tensors(self) -> Iterable[Any]:
        return tensors_in(self.value)

    def save(self, tensors: Collector, scopes: Scopes) -> Any:
        return encode(self.value, self.name, tensors)

    def differences(self, saved: Any) -> Iterator[str]:
        if isinstance(saved, list) != isinstance(self.value, list):
            yield f"{self.name}: was not a {type(self.value).__name__} in the checkpoint"

    def load(self, saved: Any, tensors: Restorer) -> None:
        decode(saved, self.value, tensors, in_place=True)
        tensors.read()


class Tensor(Container):
    kind = "tensor"
    precedence = 1

    def differences(self, saved: Any) -> Iterator[str]:
        if not fits(saved, self.value):
            yield _mismatch(self.name, saved, self.value)


class Generator(Item):
    kind = "generator"

    def tensors(self) -> Iterable[Any]:
        return ()

    def save(self, tensors: Collector, scopes: Scopes) -> Any:
        return encode(generator_state(self.value), self.name, tensors)

    def load(self, saved: Any, tensors: Restorer) -> None:
        state = decode(saved, None, tensors)
        tensors.read()
        set_generator_state(self.value, state)


class Module(Item):
    """Stored under the names of the bare model, so that wrappers can change between runs."""

    kind = "module"
    precedence = 0

    def _bare(self) -> nn.Module:
        return unwrap(self.value)

    def _buffers(self) -> dict[str, torch.Tensor]:
        found = self._bare().named_buffers(remove_duplicate=False)
        return {_plain(key): each for key, each in found}

    def record_as_built(self) -> None:
        self._built_buffers = {key: _shape_of(each) for key, each in self._buffers().items()}
        self._built_parameters = self._parameter_shapes()

    def _parameter_shapes(self) -> dict[str, Any]:
        entries = self.entries().items()
        return {key: each.shape for key, each in entries if isinstance(each, nn.Parameter)}

    def new_parameters(self) -> list[str]:
        """Return the parameters that the run has added, removed or resized since `join`."""
        changed = self._parameter_shapes().items() ^ self._built_parameters.items()
        return sorted({f"{self.name}/{key}" for key, _ in changed})

    def metadata(self) -> dict[str, Any]:
        now, built = self._buffers(), self._built_buffers
        return {"new_buffers": [key for key in now if _shape_of(now[key]) != built.get(key)]}

    def add_missing_parts(self, saved: Any, metadata: Mapping[str, Any]) -> None:
        """Register the buffers that the run had added, or given another shape."""
        wanted = [key for key in metadata.get("new_buffers", ()) if is_tensor(saved.get(key))]
        modules = self._bare().named_modules(remove_duplicate=False) if wanted else ()
        owners = {_plain(f"{path}.").removesuffix("."): module for path, module in modules}
        for key in wanted:
            path, _, name = key.rpartition(".")
            owner, node = owners.get(path), saved[key]
            if owner is not None and not fits(node, owner._buffers.get(name)):
                on_gpu = node["device"] == "cuda" and torch.cuda.is_available()
                device = "cuda" if on_gpu else "cpu"
                vars(owner).pop(name, None)
                empty = torch.empty(node["shape"], dtype=TYPES[node["dtype"]], device=device)
                owner.register_buffer(name, empty)

    def tensors(self) -> Iterable[Any]:
        return tensors_in(self.entries())

    def entries(self) -> dict[str, Any]:
        """Return the `state_dict`, with the parameters themselves and without wrappers' names."""
        state = self._bare().state_dict(keep_vars=True)
        return {_plain(key): value for key, value in state.items()}

    def named_tensors(self) -> Iterable[tuple[str, Any]]:
        return _tensors_in(self.name, self.entries())

    def save(self, tensors: Collector, scopes: Scopes) -> Any:
        return {
            key: encode(value, f"{self.name}/{key}", tensors, scopes.get(id(value), Scope.OWN))
            for key, value in self.entries().items()
        }

    def differences(self, saved: Any) -> Iterator[str]:
        entries = self.entries()
        for key in saved:
            if key not in entries:
                yield f"{self.name}/{key}: only in the checkpoint"
        for key, value in entries.items():
            if key not in saved:
                yield f"{self.name}/{key}: not in the checkpoint"
            # Buffers are left to load_state_dict, in which some modules resize theirs.
            elif isinstance(value, nn.Parameter) and not fits(saved[key], value):
                yield _mismatch(f"{self.name}/{key}", saved[key], value)

    def load(self, saved: Any, tensors: Restorer) -> None:
        state = self._bare().state_dict()
        for key, value in state.items():
            node = saved[_plain(key)]
            state[key] = decode(node, value, tensors, in_place=is_tensor(node))
        tensors.read()
        # Copies nothing that was read in place, but runs the module's own loading code.
        self._bare().load_state_dict(state)


def entries_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    for key, member in entries_of(value):
        if isinstance(member, torch.Tensor | dict | list | tuple):
            yield from _tensors_in(f"{name}/{key}", member)


def _plain(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _shape_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype


def _only_data(value: Any) -> Any:
    """Return a `state_dict` with `NotSaved` in place of each function or other object."""
    if is_data(value):
        return value
    if isinstance(value, dict):
        return {key: _only_data(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_only_data, value))
    return NotSaved


def _mismatch(name: str, saved: dict[str, Any], tensor: torch.Tensor) -> str:
    before = f"{DTYPES[saved['dtype']][0]} {saved['shape']}"
    now = f"{DTYPES[CODES[tensor.dtype]][0]} {list(tensor.shape)}"
    return f"{name}: {before} in the checkpoint, {now} now"
