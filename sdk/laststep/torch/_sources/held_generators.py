"""Finds the random number generators that data loading draws from, and replays their draws.

Besides the global generators, datasets, transforms, collate functions and samplers often hold
generators of their own. States are plain, comparable data, so that they are cheap to send from a
worker process and can be stored in a checkpoint.
"""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

States = dict[str, Any]
"""The state of each random number generator, under the path that leads to that generator."""
T = TypeVar("T")

# The search is bounded, since a dataset may hold millions of samples as Python objects.
_MAX_OBJECTS = 5000
_MAX_ELEMENTS = 256
_LEAVES = (type(None), str, bytes, int, float, torch.Tensor, type, types.ModuleType)
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__", "forward")


class HeldGenerators:
    """Captures and restores the random number generators that can be reached from `roots`.

    With `with_globals`, it covers the global CPU generators of torch, NumPy and Python too.
    """

    def __init__(self, roots: Mapping[str, Any], with_globals: bool) -> None:
        self._roots = dict(roots)
        self._globals = _global_generators() if with_globals else {}
        self._places: dict[str, tuple[Any, Any]] = {}
        """The object and the key that hold each generator, by its path."""
        self.search()

    def search(self) -> None:
        """Finds the random number generators inside the tracked objects, such as a dataset.

        It can be called again, since some generators are created only when a batch is loaded.
        """
        seen = {id(each) for each in _global_generators().values()}
        queue: deque[tuple[str, Any]] = deque([("", self._roots)])
        while queue:
            path, owner = queue.popleft()
            for key, element in referents(owner).items():
                if isinstance(element, _LEAVES) or id(element) in seen:
                    continue
                seen.add(id(element))
                if _is_generator(element):
                    self._places.setdefault(f"{path}/{key}", (owner, key))
                elif len(seen) < _MAX_OBJECTS:
                    queue.append((f"{path}/{key}", element))

    def capture(self) -> States:
        """Returns each random number generator's state, keyed by a path like `/dataset/rng`."""
        held = {path: referents(owner).get(key) for path, (owner, key) in self._places.items()}
        found = self._globals | held
        return {path: _state_of(each) for path, each in found.items() if _is_generator(each)}

    def restore(self, states: Mapping[str, Any], create: bool = True) -> None:
        """Sets the random number generators to `states`, which is an earlier result of `capture`.

        With `create`, a generator that its dataset or other owner has not made yet is created.
        """
        for path, state in states.items():
            generator = self._globals.get(path)
            if generator is None and (place := self._places.get(path) or self._follow(path)):
                owner, key = place
                generator = referents(owner).get(key)
                if generator is None and create and _can_set(owner):
                    generator = _new_generator(state)
                    (owner if isinstance(owner, dict) else vars(owner))[key] = generator
                if _is_generator(generator):
                    self._places[path] = place
            if _is_generator(generator):
                _set_state(generator, state)

    def _follow(self, path: str) -> tuple[Any, Any] | None:
        """Looks up a random number generator's path, and returns the owning object and the key.

        For "/dataset/rng", those are the dataset and "rng". The generator need not exist yet.
        """
        if not path.startswith("/"):
            return None
        *steps, last = path[1:].split("/")
        owner: Any = self._roots
        for step in steps:
            owner = {str(key): each for key, each in referents(owner).items()}.get(step)
        return owner, next((key for key in referents(owner) if str(key) == last), last)


class DrawLog:
    """Logs the random states with which a sampler or stream is read, so a resume can repeat it.

    Each read goes through `call`. A generator's state is logged only if other code has used that
    generator since the last read that did, so one entry is usually enough. A stream that shuffles
    with the generator that dropout also uses adds a few kilobytes for each batch.
    """

    def __init__(self, generators: HeldGenerators, saved: Mapping[str, Any] | None = None) -> None:
        self._generators = generators
        self._entries: dict[int, States] = dict(saved["entries"]) if saved else {}
        self._to_replay: int = saved["calls"] if saved else 0
        self._calls = 0
        self._left: States = {}
        """Each random number generator's state after the last logged call that drew from it."""

    def describe(self) -> dict[str, Any]:
        """Returns the logged states as plain data, from which a resume builds a new log."""
        return {"calls": max(self._calls, self._to_replay), "entries": dict(self._entries)}

    def call(self, function: Callable[[], T]) -> T:
        """Calls `function`, and logs the states of the random number generators that it uses.

        After a resume, a call that the checkpoint's log already covers runs with the logged states
        instead, and the generators are then put back as they were.
        """
        if self._calls < self._to_replay:
            return self._replay(function, 1)
        before = self._generators.capture()
        try:
            return function()
        finally:
            after = self._generators.capture()
            drawn = {path: state for path, state in before.items() if after.get(path) != state}
            if entry := {key: one for key, one in drawn.items() if self._left.get(key) != one}:
                self._entries[self._calls] = entry
            self._left |= {path: after[path] for path in drawn if path in after}
            self._calls += 1

    def repeat(self, function: Callable[[], Any], times: int) -> None:
        """Runs `self.call(function)` `times` times, to skip batches that were already used."""
        replayed = max(min(times, self._to_replay - self._calls), 0)
        if replayed:
            self._replay(function, replayed)
        for _ in range(times - replayed):
            self.call(function)

    def _replay(self, function: Callable[[], T], times: int) -> T:
        """Repeats the next `times` logged calls of `function`, each with its logged random states.

        It returns the last call's result, and puts the random number generators back as they were.
        """
        outside = self._generators.capture()
        self._generators.restore(self._left)
        try:
            for _ in range(times):
                if entry := self._entries.get(self._calls):
                    self._generators.restore(entry)
                self._calls += 1
                result = function()
            return result
        finally:
            drawn = set(itertools.chain.from_iterable(self._entries.values()))
            self._left = {key: s for key, s in self._generators.capture().items() if key in drawn}
            self._generators.restore(outside)


def _global_generators() -> dict[str, Any]:
    found = {"torch": torch.default_generator, "python": vars(random)["_inst"]}
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.mtrand._rand
    return found


def referents(owner: Any) -> Mapping[Any, Any]:
    """Returns the objects inside `owner` in which to search for random number generators, by key.

    Those are a container's elements, an object's attributes and methods such as `__getitem__`, or
    the global and enclosing variables that a function reads.
    """
    if isinstance(owner, dict | list | tuple):
        if len(owner) > _MAX_ELEMENTS:
            return {}
        return owner if isinstance(owner, dict) else dict(enumerate(owner))
    if isinstance(owner, types.MethodType):
        return {"__self__": owner.__self__, "__func__": owner.__func__}
    if isinstance(owner, functools.partial):
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    if isinstance(owner, types.FunctionType):
        return _outer_variables(owner)
    attributes = getattr(owner, "__dict__", None)
    kind = type(owner)
    # A bound method that collates leads to its framework's Trainer, and from there to everything.
    if not isinstance(attributes, dict) or any(each.__name__ == "Trainer" for each in kind.__mro__):
        return {}
    if kind.__module__.startswith("torch."):
        return attributes
    return {name: getattr(kind, name, None) for name in _LOADING_METHODS} | attributes


def _outer_variables(function: types.FunctionType) -> dict[str, Any]:
    """Returns the global and enclosing variables that a function reads."""
    if (function.__module__ or "").startswith("torch."):
        return {}
    code, names = function.__code__, function.__globals__
    found = {name: names[name] for name in code.co_names if name in names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
    return found


def _can_set(owner: Any) -> bool:
    """Returns whether a new key or attribute can be assigned to `owner`."""
    return isinstance(owner, dict) or isinstance(getattr(owner, "__dict__", None), dict)


def _is_generator(value: Any) -> bool:
    """Returns whether `value` is a CPU random number generator whose state can be set."""
    if isinstance(value, torch.Generator):
        return value.device.type == "cpu"
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    module = sys.modules.get("numpy.random")
    return module is not None and isinstance(value, module.Generator | module.RandomState)


def _state_of(generator: Any) -> tuple[str, Any]:
    """Returns a generator's kind and its state, as plain data that can be compared."""
    if isinstance(generator, torch.Generator):
        # Not a tensor, which would go through shared memory on its way from a worker.
        state = generator.get_state()
        return "torch", ctypes.string_at(state.data_ptr(), state.numel())
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return "python", (version, array.array("I", words).tobytes(), gauss)
    if hasattr(generator, "bit_generator"):
        return "numpy", _without_arrays(generator.bit_generator.state)
    return "numpy-legacy", _without_arrays(generator.get_state(legacy=False))


def _set_state(generator: Any, state: Iterable[Any]) -> None:
    kind, value = state
    if kind == "torch":
        generator.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))
    elif kind == "python":
        version, words, gauss = value
        generator.setstate((version, tuple(array.array("I", words)), gauss))
    elif kind == "numpy":
        generator.bit_generator.state = _with_arrays(value)
    else:
        generator.set_state(_with_arrays(value))


def _new_generator(state: Iterable[Any]) -> Any:
    kind, value = state
    if kind == "torch":
        return torch.Generator()
    if kind == "python":
        return random.Random()
    import numpy

    known = {each.__name__: each for each in numpy.random.BitGenerator.__subclasses__()}
    bits: Any = known[value["bit_generator"]]
    return (numpy.random.Generator if kind == "numpy" else numpy.random.RandomState)(bits())


def _without_arrays(value: Any) -> Any:
    """Returns a NumPy generator's state with each array as its dtype and bytes."""
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    return (value.dtype.str, value.tobytes()) if getattr(value, "ndim", 0) else value


def _with_arrays(value: Any) -> Any:
    """Returns a NumPy generator's state with each pair of dtype and bytes as an array again."""
    import numpy

    if isinstance(value, dict):
        return {key: _with_arrays(each) for key, each in value.items()}
    return numpy.frombuffer(value[1], value[0]) if isinstance(value, tuple) else value
