"""Reads the stack, the bytecode and the source of the script that draws a Loader's batches.

An iterator is told nothing about the loop around it, and a resume starts that loop again. What the
loop would have done next has to be read from the script. Without its source, nothing is assumed.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from laststep._loop.frames import parse, source_of

_PLUMBING = ("laststep.", "queue.")
_VALUES = (ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Tuple)
_OPERATIONS = (ast.Compare, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Call)


def stack() -> list[FrameType]:
    """Returns this thread's frames, innermost first, without those of laststep and of `queue`."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not f"{frame.f_globals.get('__name__')}.".startswith(_PLUMBING):
            found.append(frame)
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return found


def site(frames: list[FrameType]) -> int:
    """Returns a number that identifies a place in the script, given its stack frames.

    It is a checksum of the function names and the text of the current lines, and not of their line
    numbers. So a resume still recognizes the place after an edit elsewhere in the script.
    """
    parts = []
    for frame in frames:
        lines, at = linecache.getlines(frame.f_code.co_filename), frame.f_lineno or 0
        line = (lines[at - 1], lines[:at].count(lines[at - 1])) if 0 < at <= len(lines) else at
        parts.append((frame.f_code.co_name, line))
    return zlib.crc32(repr(parts).encode())


def is_generator(frame: FrameType) -> bool:
    """Returns whether `frame` is running a generator function."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def asks_for_item(frame: FrameType) -> bool:
    """Returns whether a `for` statement in `frame` is waiting for its next item."""
    code, offset = frame.f_code.co_code, max(frame.f_lasti, 0)
    while offset and dis.opname[code[offset]] == "CACHE":
        offset -= 2
    return dis.opname[code[offset]] == "FOR_ITER"


def is_looping() -> bool:
    """Returns whether the code that is asking for a batch is a `for` statement or a generator.

    The alternative is a single call such as `next(iterator)`.
    """
    return any(is_generator(frame) or asks_for_item(frame) for frame in stack()[:1])


def calls_next() -> bool:
    """Returns whether the script's line that calls laststep is a call of `next`."""
    return any(
        "next(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        and not asks_for_item(frame)
        for frame in stack()[:1]
    )


def variables(frame: FrameType) -> dict[str, Any]:
    """Returns a copy of the local variables of `frame`."""
    found = frame.f_locals
    copied = dict(found)
    is_snapshot = frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(found) is dict
    # The frame keeps its snapshot, and with it this step's activations, until the function ends.
    # More references mean that the script has called locals().
    if is_snapshot and sys.getrefcount(found) <= 3 and frame.f_trace is None:
        found.clear()
    return copied


@dataclass(frozen=True)
class ForStatement:
    """Identifies a running `for` loop.

    It does not hold the loop's frame, which would keep that frame's variables alive.
    """

    frame_id: int
    code: CodeType
    line: int

    def running_in(self) -> FrameType | None:
        """Returns the loop's frame if this thread is still inside the loop."""
        for frame in stack():
            if id(frame) == self.frame_id and frame.f_code is self.code:
                path = _path(self.code, self.line)
                inside = not path or any(each is path[-1] for each in statements_around(frame))
                return frame if inside else None
        return None

    def is_about_to_break(self) -> bool:
        """Returns whether the script is certain to leave this `for` loop in the current iteration.

        It looks ahead in the source for a `break` or `return`, either unconditional or under an
        `if` whose condition is already true.
        """
        frame, path = self.running_in(), _path(self.code, self.line)
        if frame is None or not path:
            return False
        assigned: set[str] = set()
        for statement in _rest_of_iteration(statements_around(frame)[len(path) - 1 :]):
            if isinstance(statement, ast.If) and _leaves(statement.body[-1]):
                if _holds(statement.test, frame, assigned):
                    return True
            elif _leaves(statement):
                return True
            assigned |= _assigned_names([statement])
        return False

    def may_be_followed_by_code(self) -> bool:
        """Returns whether the script may run other code after this `for` loop, before repeating it.

        An example is a validation that follows the loop over the batches in each epoch.
        """
        path = _path(self.code, self.line)
        outer = path[:-1]
        if outer and isinstance(outer[-1], ast.For | ast.While):
            return outer[-1].body[-1] is not path[-1]
        in_a_loop = any(isinstance(each, ast.For | ast.While) for each in outer)
        return in_a_loop or self.code.co_name != "<module>"


def needs_a_batch(frame: FrameType) -> bool:
    """Returns whether the prefetcher that runs in `frame` would fail on a Loader with no batches.

    Judging by its source, it would if it calls `next()` with no default and outside a `try`, or if
    it yields a last batch after its `for` loop.
    """
    path = statements_around(frame)
    if not path or any(isinstance(each, ast.Try) for each in path):
        return False
    if not isinstance(path[-1], ast.For):
        return any(_is_call(each, "next") and len(each.args) == 1 for each in ast.walk(path[-1]))  # type: ignore[attr-defined]
    # A generator that yields its last batch after the loop, as timm's PrefetchLoader does.
    after = _statements_after(path[-2], path[-1]) if len(path) > 1 else []
    return any(isinstance(each, ast.Expr) and isinstance(each.value, ast.Yield) for each in after)


def rest_of_pass(frame: FrameType) -> tuple[list[ast.stmt], bool]:
    """Returns the statements that `frame` has yet to run in this iteration of its loop, and a flag.

    If the current line is in no loop, the statements go to the end of the function. The flag is
    then false, which means that the iteration goes on in a calling function.
    """
    path = statements_around(frame)
    if not path or isinstance(path[-1], ast.For | ast.While):
        return [], bool(path)
    loops = [at for at, each in enumerate(path) if isinstance(each, ast.For | ast.While)]
    rest = list(_rest_of_iteration(path[loops[-1] if loops else 0 :]))
    if isinstance(here := path[-1], ast.If) and not _leaves(here.body[-1]):
        rest = here.body + rest
    rest = list(itertools.takewhile(lambda each: not isinstance(each, ast.Continue), rest))
    if is_generator(frame):  # its iteration ends where it hands out the next step
        return list(itertools.takewhile(lambda each: not _yields(each), rest)), True
    return rest, bool(loops)


def certain_to_run(statements: list[ast.stmt], frame: FrameType) -> list[ast.stmt]:
    """Returns those of `statements` that are sure to run, judging by the variables in `frame`.

    The body of an `if` is included only if its condition is already true. The list ends at the
    first `break`, `continue` or `return`.
    """
    found: list[ast.stmt] = []
    for each in statements:
        if not isinstance(each, ast.If):
            found.append(each)
        elif _holds(each.test, frame, _assigned_names(found)):
            found += certain_to_run(each.body, frame)
        if found and (_leaves(found[-1]) or isinstance(found[-1], ast.Continue)):
            break
    return found


def loop_after_join(frame: FrameType) -> list[ast.stmt]:
    """Returns the body of the outermost loop that `frame` is in, or an empty list if there is none.

    A loop that contains the call of `laststep.join` is passed over, since it is not a training
    loop.
    """
    for each in statements_around(frame):
        if isinstance(each, ast.For | ast.While) and not contains_join(each):
            return each.body
    return []


def contains_join(statement: ast.stmt) -> bool:
    """Returns whether a statement, such as a loop, has a call of `laststep.join` in it."""
    return any(map(_joins, ast.walk(statement)))


def _joins(node: ast.AST) -> bool:
    """Returns whether a syntax node is a call of `laststep.join`."""
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("join", "laststep.join")


def _yields(statement: ast.stmt) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(statement))


def statements_around(frame: FrameType) -> list[ast.stmt]:
    """Returns the statements around the frame's current line, from the outside in."""
    return _path(frame.f_code, frame.f_lineno or 0)


@functools.lru_cache(maxsize=256)
def _path(code: CodeType, line: int) -> list[ast.stmt]:
    """Returns the nested statements that contain line number `line` in the source file of `code`.

    The outermost comes first. It is the enclosing function's `def`, or a top-level statement.
    """
    path: list[ast.stmt] = []
    for node in ast.walk(parse(source_of(code))):
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            path = [node] if isinstance(node, ast.FunctionDef) else [*path, node]
    return path


def _rest_of_iteration(path: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields the statements that come after a given statement in the same iteration of a loop.

    `path` lists nested statements, from the loop in to the given statement. Nothing is yielded if
    there is a second loop among them.
    """
    if not any(isinstance(each, ast.For | ast.While) for each in path[1:]):
        for parent, child in reversed(list(itertools.pairwise(path))):
            yield from _statements_after(parent, child)


def _statements_after(parent: ast.stmt, child: ast.stmt) -> list[ast.stmt]:
    for name in ("body", "orelse"):
        if child in (block := getattr(parent, name, [])):
            return list(block[block.index(child) + 1 :])
    return []


def _leaves(statement: ast.stmt) -> bool:
    """Returns whether a statement is a `break` or a `return`."""
    return isinstance(statement, ast.Break | ast.Return)


def _assigned_names(statements: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _is_call(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == name


def _holds(condition: ast.expr, frame: FrameType, assigned: set[str]) -> bool:
    """Returns whether the `condition` of an `if` that `frame` has yet to reach is sure to be true.

    `assigned` has the variables that are set before the `if` is reached. A condition that reads one
    of them, or calls anything but `len`, is not evaluated and counts as false.
    """
    for node in ast.walk(condition):
        if isinstance(node, ast.expr) and not isinstance(node, _VALUES + _OPERATIONS):
            return False
        if isinstance(node, ast.Call) and not _is_call(node, "len"):
            return False
        if isinstance(node, ast.Name) and node.id in assigned:
            return False
    try:
        code = compile(ast.Expression(condition), frame.f_code.co_filename, "eval")
        return bool(eval(code, frame.f_globals, variables(frame)))
    except Exception:  # the script will meet the same error, and the save must not
        return False
