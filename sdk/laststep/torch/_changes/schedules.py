"""Reads a learning-rate scheduler's settings, and takes it back to its first step."""

from __future__ import annotations

import functools
import inspect
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from laststep.torch._changes.digests import digest
from laststep.torch._changes.object_graph import is_data, join

_DEEPEST = 4


def is_scheduler(value: Any) -> bool:
    """Returns whether `value` is a scheduler of PyTorch, or one of another library such as timm."""
    if isinstance(value, LRScheduler):
        return True
    steers = isinstance(getattr(value, "__dict__", {}).get("optimizer"), torch.optim.Optimizer)
    named = any(word in type(value).__name__ for word in ("Schedule", "LR", "Warm"))
    return steers and named and not isinstance(value, torch.nn.Module | torch.optim.Optimizer)


class Schedule:
    """Remembers a learning-rate scheduler's initial attributes, to detect edits and to reset it.

    It also covers nested schedulers, as in `SequentialLR`.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.parts = dict(_parts("", scheduler, set()))
        """The scheduler itself and each scheduler or callable object inside it, by path."""
        self._built = {path: _copy(vars(part)) for path, part in self.parts.items()}
        self._start = self.position()
        self.settings = {"class": type(scheduler).__name__}
        """The digests of the scheduler's attributes and of the values that its functions read."""
        for path, attributes in self._built.items():
            for key, value in attributes.items():
                self.settings |= _settings(join(path, key), value, frozenset(), 0)

    def position(self) -> float:
        """Returns the scheduler's step count, which PyTorch calls `last_epoch`."""
        position: float = getattr(self.scheduler, "last_epoch", 0)
        return position

    def can_replay(self, position: float) -> bool:
        """Returns whether plain calls of `step()` can bring the scheduler to the count `position`.

        They cannot if `step` takes an argument such as a metric, or if `position` is not past the
        initial count.
        """
        steps = [part.step for part in self.parts.values() if is_scheduler(part)]
        takes_more = any(set(inspect.signature(step).parameters) - {"epoch"} for step in steps)
        return isinstance(self.scheduler, LRScheduler) and position > self._start and not takes_more

    def rewind(self) -> None:
        """Resets the scheduler, and those nested in it, to how they were before training."""
        for path, part in self.parts.items():
            vars(part).clear()
            vars(part).update(_copy(self._built[path]))

    def built_values(self) -> Iterator[tuple[str, Any, str, Any]]:
        """Yields the initial value of each scheduler attribute that can be saved without pickle.

        Each result is the attribute's dotted path, the object that has it, its name and that value.
        """
        for path, attributes in self._built.items():
            for key, value in attributes.items():
                if is_data(value):
                    yield join(path, key), self.parts[path], key, _copy(value)


def _parts(path: str, part: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yields a scheduler, and the schedulers and callable objects inside it, with their paths."""
    seen.add(id(part))
    yield path, part
    for key, value in vars(part).items():
        many = isinstance(value, list | tuple)
        for index, element in enumerate(value if many else [value]):
            if id(element) not in seen and (is_scheduler(element) or _is_callable_object(element)):
                name = join(join(path, key), index) if many else join(path, key)
                yield from _parts(name, element, seen)


def _is_callable_object(value: Any) -> bool:
    """Returns whether `value` is an instance with `__call__`, and no function, class or module.

    `LambdaLR` saves the attributes of such an object in its `state_dict`.
    """
    other = inspect.isroutine(value) or isinstance(value, type | torch.nn.Module)
    return callable(value) and hasattr(value, "__dict__") and not other


def _copy(value: Any) -> Any:
    """Copies containers and scalar tensors, but no other objects, which may hold a model."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if not value.dim() else value
    if type(value) is dict:
        return {key: _copy(element) for key, element in value.items()}
    return type(value)(map(_copy, value)) if type(value) in (list, tuple) else value


def _settings(path: str, value: Any, names: frozenset[str], depth: int) -> dict[str, str]:
    """Returns, by path, short texts for a scheduler's attribute that change when it is edited.

    For a function, such as an `lr_lambda`, they cover its code and the variables that it reads. It
    is never called, since that may have side effects. Where such a variable is an object or a dict,
    only the fields in `names`, which the function's code mentions, are covered.
    """
    found: dict[str, str] = {}
    inner: dict[Any, Any] = {}
    if (depth and isinstance(value, Mapping)) or (depth and _is_namespace(value)):
        fields = value if isinstance(value, Mapping) else vars(value)
        inner = {key: fields[key] for key in fields if str(key).lstrip("_") in names}
    elif is_data(value):
        return {path: digest(value)}
    elif isinstance(value, list | tuple):
        inner, depth = dict(enumerate(value)), depth - 1
    elif isinstance(value, functools.partial):
        inner = {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
    elif isinstance(value, types.MethodType) and inspect.isfunction(value.__func__):
        names = _names(value.__func__.__code__)
        inner = {"function": value.__func__, "self": value.__self__}
    elif inspect.isfunction(value):
        code, names = value.__code__, _names(value.__code__)
        constants = digest([each for each in code.co_consts if not inspect.iscode(each)])
        found[path] = f"<code {zlib.crc32(code.co_code + constants.encode()):08x}>"
        inner = {name: value.__globals__[name] for name in names if name in value.__globals__}
        inner |= dict(enumerate(value.__defaults__ or ())) | _closure(value)
    for key, element in inner.items() if depth < _DEEPEST else ():
        found |= _settings(join(path, key), element, names, depth + 1)
    return found


def _is_namespace(value: Any) -> bool:
    """Returns whether `value` is a plain object with attributes, such as parsed arguments."""
    other = isinstance(value, types.ModuleType | type | functools.partial | torch.Tensor)
    return hasattr(value, "__dict__") and not (other or inspect.isroutine(value))


def _names(code: types.CodeType) -> frozenset[str]:
    """Returns the names and the string constants that a function's code mentions."""
    return frozenset([*code.co_names, *(each for each in code.co_consts if type(each) is str)])


def _closure(function: types.FunctionType) -> dict[str, Any]:
    """Returns the variables that a function reads from its enclosing functions."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # the script assigns that variable only later
            continue
    return values
