"""Fast-forwards `data` on a resume, in a loop such as `zip(job.steps(), data)` over a plain list.

A restarted script iterates over the list or range from its first item again, unless it slices it at
`job.step` itself. Each checkpoint records the iterator's starting position, so that a resume can
tell those two cases apart.
"""

from __future__ import annotations

import ast
import collections
import dis
import gc
import inspect
import itertools
import json
import operator
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import GeneratorType
from typing import Any

from laststep._loop import iterator_fields as fields
from laststep._resume_check import findings
from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError

_RANGE = type(iter(range(0)))
_STANDARD_MODULES = ("builtins", "collections", "_collections", "itertools")


@dataclass(frozen=True)
class Cursor:
    """An iterator over a list or a range that is zipped with `job.steps()`, and its position.

    Such an iterator has no `state_dict`, so a resume has to skip the items of earlier steps.
    """

    iterator: Any
    position: float
    """A number that grows by one with each item that the iterator gives."""
    left: int = sys.maxsize
    """How many items the iterator has left."""

    def skip(self, count: int) -> None:
        """Advances the iterator by `count` items, without loading them where that is possible."""
        if type(self.iterator).__name__ == "iterator":  # it would call __getitem__ for each
            self.iterator.__setstate__(self.iterator.__reduce__()[2] + count)
        else:
            collections.deque(itertools.islice(self.iterator, count), maxlen=0)


class _EnumerateCursor(Cursor):
    """An `enumerate` around `job.steps()`, which a resume advances by changing its count."""

    def skip(self, count: int) -> None:
        """Adds `count` to the index that the `enumerate` yields next, and consumes no item."""
        fields.field(self.iterator, fields.ENUMERATE_INDEX).value += count


class Sequences:
    """Makes plain lists and ranges in `zip(job.steps(), data)` continue in place after a resume.

    It saves each iterator's starting position with every checkpoint. A resume skips one item for
    each step since then.
    """

    def __init__(self, origins: Iterable[list[Any]] = ()) -> None:
        self.origins = list(origins)
        """For each zipped sequence, a step and the position at which the script began it then."""
        self._resumed = False

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes the starting position of each iterator zipped with `job.steps()` to a file.

        The file is part of the checkpoint, and lets a resume skip the items that were already used.
        """
        if self.origins:
            path, content = _file(checkpoint, checkpoint.rank), json.dumps(self.origins).encode()
            path.write_bytes(content)
            if checkpoint.memory:  # where a file needs no flush
                checkpoint.declare(path, len(content), zlib.crc32(content))

    def load(self, checkpoint: Checkpoint) -> None:
        """Reads from a checkpoint the starting position of each list zipped with `job.steps()`.

        `move_to` needs these to skip the items that earlier attempts have used.
        """
        file = _file(checkpoint, checkpoint.rank % checkpoint.world_size)
        self.origins = json.loads(file.read_text()) if file.exists() else []
        self._resumed = checkpoint.step > 0

    def move_to(self, step: int, inputs: Iterable[Any], enumerators: Iterable[Any] = ()) -> None:
        """Fast-forwards the iterators that are zipped with `job.steps()` to the resumed `step`.

        `inputs` are the `zip`'s other iterators, and `enumerators` the `enumerate` objects around
        the steps. An iterator at its saved starting position skips one item for each step since.
        One that the script has advanced itself is left alone, and any other is reported as a
        difference.
        """
        found = [cursor for each in inputs for cursor in cursors(each)]
        for each in enumerators if fields.are_known() else ():
            found.append(_EnumerateCursor(each, fields.field(each, fields.ENUMERATE_INDEX).value))
        origins, self.origins = self.origins, []
        if len(origins) != len(found):
            origins = [[step, None if self._resumed else each.position] for each in found]
        for cursor, (first, position) in zip(found, origins, strict=True):
            if cursor.position == position and step - first <= cursor.left:
                cursor.skip(step - first)
            elif position is None or cursor.position != position + step - first:
                first, position = step, cursor.position
                findings.note_difference(
                    "zip",
                    step,
                    "the checkpoint does not tell where the sequence that is zipped with "
                    "job.steps() goes on, as when its length has changed, so it is read from its "
                    "first item. Index it by the step, or use a laststep.torch.Loader",
                )
            self.origins.append([first, position])


def cursors(iterator: Any) -> Iterator[Cursor]:
    """Yields a `Cursor` for each list or range behind `iterator` that a resume must fast-forward.

    It looks through wrappers that pass items on one for one, such as `zip`, `map` and `enumerate`,
    and skips objects with a `load_state_dict`. Raises `UsageError` for an iterable with a length
    that can be neither fast-forwarded nor saved.
    """
    kind = type(iterator)
    if kind in (zip, map, enumerate, itertools.cycle):
        held = [each for each in gc.get_referents(iterator) if not isinstance(each, type)]
        inputs = held[0] if kind in (zip, map) else held[:1]
        for inner in (cursor for each in inputs for cursor in cursors(each)):
            if kind in (zip, map):
                yield inner
            else:  # these count or keep what passes through them
                left = inner.left if kind is enumerate else sys.maxsize
                yield Cursor(iterator, inner.position, left)
                return
    elif kind is itertools.count:
        start, stride = ast.literal_eval(repr(iterator)[len("count(") : -1] + ", 1")[:2]
        yield Cursor(iterator, start / (stride or 1))
    elif kind is _RANGE:
        _, (whole,), index = iterator.__reduce__()
        position = whole.start // whole.step + (index or 0)
        yield Cursor(iterator, position, operator.length_hint(iterator))
    elif kind is GeneratorType:
        yield from _generator_cursors(iterator)
    elif kind.__module__ in _STANDARD_MODULES:
        left = operator.length_hint(iterator, -1)
        if left >= 0 and not any(map(_has_state, gc.get_referents(iterator)[:2])):
            yield Cursor(iterator, -left, left)


def _generator_cursors(generator: Any) -> Iterator[Cursor]:
    """Yields a `Cursor`, for fast-forwarding, for each list or dataset that a generator will read.

    The generator must not have started. Only generator expressions and the `__iter__` of a dataset
    or a progress bar are understood.
    """
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return
    code, variables = generator.gi_code, inspect.getgeneratorlocals(generator)
    if code.co_name == "<genexpr>":
        names = [each.opname for each in dis.get_instructions(code)]
        if names.count("FOR_ITER") == 1 and not any("_IF_" in each for each in names):
            yield from cursors(variables[".0"])
        return
    owner: Any = variables.get("self") if code.co_name == "__iter__" else None
    owner = getattr(owner, "iterable", owner)
    if not hasattr(owner, "__len__") or _has_state(owner):
        return
    if hasattr(owner, "__getitem__"):
        yield Cursor(generator, -len(owner), len(owner))
    elif not any(map(_has_state, getattr(owner, "__dict__", {}).values())):
        raise UsageError(
            f"the {type(owner).__name__} that is zipped with job.steps() would start again after "
            "a resume. Give it state_dict() and load_state_dict() and save it with the state, or "
            "use a list or a laststep.torch.Loader"
        )


def _has_state(value: Any) -> bool:
    """Returns whether `value` or its sampler has a state that the script can save."""
    return any(hasattr(each, "load_state_dict") for each in (value, getattr(value, "sampler", 0)))


def _file(checkpoint: Checkpoint, rank: int) -> Path:
    return checkpoint.directory / f"laststep-zip-{rank:05d}.json"
