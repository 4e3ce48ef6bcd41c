"""Reads from a script's source how its loop over epochs counts, and where that count starts."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from laststep._loop import frames
from laststep.torch._introspection import script

_RANGES = ("range", "trange")
_PROGRESS_BARS = ("tqdm", "track")


@dataclass(frozen=True)
class RangeHeader:
    """The first line of a `for` statement that loops over `range(...)` or tqdm's `trange(...)`."""

    loop: ast.stmt
    function: str
    """The global or built-in name that the line calls."""
    is_fixed: bool
    """Whether the range starts at a constant, so that the script does not resume it itself."""


@dataclass(frozen=True)
class FixedLoop:
    """A loop whose count starts at a constant in every attempt."""

    loop: ast.stmt
    where: str
    """The loop's line and file, for a message."""
    is_bounded: bool
    """Whether it is a loop over a range."""
    is_used: bool
    """Whether the count goes to `set_epoch` or into a comparison."""
    makes_iterators: bool
    """Whether the loop calls `iter()` itself, and is not a consumer of a generator that does."""


def range_header(frame: FrameType) -> RangeHeader | None:
    """Returns the header of the loop over a range that `frame` is about to start, if any."""
    path = script.statements_around(frame)
    loop = path[-1] if path else None
    if not isinstance(loop, ast.For):
        return None
    call = _without_progress_bars(loop.iter)
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        return None
    name = call.func.id
    uses = sum(getattr(each, "id", None) == name for each in ast.walk(loop.iter))
    if name not in _RANGES or name not in frame.f_code.co_names or uses > 1:
        return None
    return None if _counts_what_is_left(call) else RangeHeader(loop, name, _starts_fixed(call))


def fixed_loops(stack: list[FrameType]) -> Iterator[FixedLoop]:
    """Yields the script's running loops that began after `join` and count from a constant.

    `stack` has the frames that have led to a call of `iter(loader)`, innermost first.
    """
    last_generator = max(
        (at for at, each in enumerate(stack) if script.is_generator(each)), default=len(stack)
    )
    for at, frame in enumerate(stack):
        # The last statement is the one that makes the call, so the call is not in its body.
        path = script.statements_around(frame)
        for loop in path[:-1]:
            if not isinstance(loop, ast.For | ast.While) or script.contains_join(loop):
                continue
            is_function = isinstance(path[0], ast.FunctionDef)
            scope = path[0] if is_function else frames.parse(frames.source_of(frame.f_code))
            counters, is_bounded = _fixed_counters(loop, scope)
            if counters or is_bounded:
                where = f"line {loop.lineno} of {frame.f_code.co_filename}"
                is_used = not counters.isdisjoint(_deciding_names(loop))
                yield FixedLoop(loop, where, is_bounded, is_used, at <= last_generator)


def _fixed_counters(loop: ast.For | ast.While, scope: ast.AST) -> tuple[set[str], bool]:
    """Returns the variables that count a loop's iterations from a constant, and if it has a range.

    `scope` is the function or module that the loop is in.
    """
    if isinstance(loop, ast.While):
        steps = (each.target for each in loop.body if isinstance(each, ast.AugAssign))
        names = {each.id for each in steps if isinstance(each, ast.Name)}
        return {name for name in names if isinstance(_only_value(name, scope), ast.Constant)}, False
    source = _only_value(loop.iter.id, scope) if isinstance(loop.iter, ast.Name) else loop.iter
    call = _without_progress_bars(source)
    if not isinstance(call, ast.Call) or _called(call) not in (*_RANGES, "count"):
        return set(), False
    if not _starts_fixed(call) or _counts_what_is_left(call):
        return set(), False
    return {ast.unparse(loop.target)}, _called(call) in _RANGES


def _deciding_names(loop: ast.stmt) -> set[str]:
    """Returns the variables that a loop gives to `set_epoch` or compares to decide when to end."""
    deciding: list[ast.AST] = [loop.test] if isinstance(loop, ast.While) else []
    for node in ast.walk(loop):
        if isinstance(node, ast.Call) and _called(node) == "set_epoch":
            deciding += node.args
        elif isinstance(node, ast.If) and isinstance(node.body[-1], ast.Break | ast.Return):
            deciding.append(node.test)
    return {one.id for each in deciding for one in ast.walk(each) if isinstance(one, ast.Name)}


def _only_value(name: str, scope: ast.AST) -> ast.expr | None:
    """Returns what `scope` assigns to the variable `name`, if it does so just once, `+=` aside."""
    nodes = list(ast.walk(scope))
    stepped = {id(each.target) for each in nodes if isinstance(each, ast.AugAssign)}
    names = (each for each in nodes if isinstance(each, ast.Name) and id(each) not in stepped)
    targets = [each for each in names if each.id == name and isinstance(each.ctx, ast.Store)]
    assignments = (each for each in nodes if isinstance(each, ast.Assign))
    return next((each.value for each in assignments if each.targets == targets), None)


def _without_progress_bars(value: ast.expr | None) -> ast.expr | None:
    while isinstance(value, ast.Call) and _called(value) in _PROGRESS_BARS and value.args:
        value = value.args[0]
    return value


def _starts_fixed(call: ast.Call) -> bool:
    """Returns whether a call of `range`, `trange` or `itertools.count` starts at a constant."""
    if any(isinstance(each, ast.Starred) for each in call.args):
        return False
    if _called(call) == "count":
        starts = [*call.args, *(each.value for each in call.keywords)][:1]
    else:
        starts = call.args[:-1][:1]
    return all(isinstance(each, ast.Constant) for each in starts)


def _counts_what_is_left(call: ast.Call) -> bool:
    """Returns whether a call has the form `range(total - done)`, which resumes by itself."""
    (only,) = call.args if len(call.args) == 1 else (None,)
    is_difference = isinstance(only, ast.BinOp) and isinstance(only.op, ast.Sub)
    return is_difference and not isinstance(getattr(only, "right", None), ast.Constant)


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))
