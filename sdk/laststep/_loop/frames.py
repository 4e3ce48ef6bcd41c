"""Reads from the Python stack how the script has left its training loop.

Python tells an iterator nothing when a loop ends early: it only drops it, and does so in the same
way for `break`, for an exhausted `zip` and for an exception. A final checkpoint after an exception
would hold half a step, so whatever cannot be told apart here counts as an exception.
"""

from __future__ import annotations

import ast
import dis
import functools
import gc
import inspect
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Literal

Departure = Literal["break", "exhausted"]
"""The loop was left by `break` or `return`, or something around the iterator ran out."""

_ASKS_FOR_ITEM = {"FOR_ITER", "SEND", "YIELD_FROM"}
_DISCARDS_ITERATOR = {"POP_TOP", "POP_ITER"}
_SUSPENDED = {"YIELD_VALUE", "YIELD_FROM", "RESUME"}
_LOOPS = (ast.For, ast.While)
_NOT_THE_SCRIPTS = (f"{Path(ast.__file__).parent}/", f"{Path(__file__).parents[1]}/")
"""The folders of the standard library and of laststep."""


@dataclass(frozen=True)
class Position:
    """Where a frame stood. It does not hold the frame, which would keep its variables alive."""

    frame_id: int
    code: CodeType
    offset: int
    line: int

    def is_in(self, frame: FrameType) -> bool:
        return id(frame) == self.frame_id and frame.f_code is self.code

    def is_at(self, frame: FrameType) -> bool:
        return self.is_in(frame) and _offset(frame) == self.offset


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, up to the top level of the script's module."""
    while frame is not None:
        yield frame
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back


def position(frame: FrameType) -> Position:
    return Position(id(frame), frame.f_code, _offset(frame), frame.f_lineno)


def is_plain_for(frame: FrameType) -> bool:
    """Return whether `frame` is starting a `for` loop that no other iterator drives."""
    return _instruction(frame) == "GET_ITER" and not _is_generator(frame)


def for_statement(frame: FrameType | None) -> Position | None:
    """Return the `for` statement that is asking for an item, past any wrappers in between."""
    for caller in stack(frame):
        if not _is_wrapper(caller.f_code):
            return position(caller) if _instruction(caller) == "FOR_ITER" else None
    return None


def departure(frame: FrameType | None, asked_from: Iterable[Position]) -> Departure | None:
    """Return why `frame` is dropping the loop's iterator, or `None` if it may be an exception.

    `asked_from` is the stack from which the loop asks for its items.
    """
    for caller in stack(frame):
        instruction = _instruction(caller)
        if instruction in _ASKS_FOR_ITEM and any(each.is_at(caller) for each in asked_from):
            return None if _is_raising(caller) else "exhausted"
        if instruction == "END_SEND":
            return "exhausted"
        if instruction in _DISCARDS_ITERATOR:
            return "exhausted" if _instruction(caller, back=1) == "END_FOR" else "break"
        if not _is_being_closed(caller):  # as is a wrapper, such as a progress bar
            break
    return None


def ran_out_unasked(frame: FrameType | None, creators: Iterable[Position]) -> bool:
    """Return whether a loop has ended before it asked for its first step.

    `creators` is the stack that called `job.steps()`.
    """
    if frame is None or not any(each.is_in(frame) for each in creators):
        return False
    return departure(frame, [position(frame)]) == "exhausted"


def is_outside(statement: Position, frame: FrameType) -> bool:
    """Return whether the code that runs in `frame` has left the body of that `for` statement."""
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    if (owner := next(filter(statement.is_in, callers), None)) is None:
        return not statement.code.co_flags & inspect.CO_COROUTINE  # which may be suspended
    # The file may have been edited, and the compiler may move parts of the body: both must agree.
    if statement.offset <= _offset(owner) < _end_offset(statement):
        return False
    body = _body(statement)
    return bool(body) and not statement.line <= owner.f_lineno <= (body[-1].end_lineno or 0)


def has_break(statement: Position) -> bool:
    """Return whether the body of that `for` statement may contain a `break` or a `return`."""
    nodes = [inner for part in _body(statement) for inner in ast.walk(part)]
    return not nodes or any(isinstance(node, (ast.Break, ast.Return)) for node in nodes)


def has_returned(frame: FrameType) -> bool:
    """Return whether a frame that is over ran to its end, and was not ended by an exception."""
    return _instruction(frame).startswith("RETURN_")


def may_swallow_exception(positions: Iterable[Position]) -> bool:
    """Return whether the script could catch an exception from its training loop and go on.

    It could if a handler surrounds one of the positions, or any loop in one of their files.
    """
    for each in positions:
        if _is_wrapper(each.code):  # what the loop's body raises never passes through it
            continue
        if (nodes := _nodes(each.code)) is None:
            return True
        for guarded in filter(None, map(_guarded_statements, nodes)):
            if guarded[0].lineno <= each.line <= (guarded[-1].end_lineno or sys.maxsize):
                return True
            if any(isinstance(inner, _LOOPS) for part in guarded for inner in ast.walk(part)):
                return True
    return False


def source_of(code: CodeType) -> str:
    """Return the text of the file that `code` is from, which is empty if it cannot be read."""
    return "".join(linecache.getlines(code.co_filename))


def is_the_scripts(file: str) -> bool:
    """Return whether a file is the script's own, and not Python's or an installed library's."""
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return file.endswith(".py") and not (is_installed or file.startswith(_NOT_THE_SCRIPTS))


def script_sources() -> list[str]:
    """Return the text of each of the script's own files that is running or has been imported."""
    # Not getattr(), which would make a lazy module import itself.
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    files = {object.__getattribute__(each, "__dict__").get("__file__") for each in modules}
    files |= {each.f_code.co_filename for each in stack(sys._getframe())}
    own = (each for each in files if isinstance(each, str) and is_the_scripts(each))
    return ["".join(linecache.getlines(each)) for each in own]


@functools.lru_cache(maxsize=64)
def parse(source: str) -> ast.Module:
    """Return the tree of a file's text, which is empty if that is no Python."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has been edited since it was imported
        return ast.Module([], [])


def definition(code: CodeType) -> ast.FunctionDef | None:
    """Return the `def` statement that `code` was compiled from, if it can be read."""
    return _definitions(source_of(code)).get((code.co_name, code.co_firstlineno))


@functools.lru_cache(maxsize=64)
def _definitions(source: str) -> dict[tuple[str, int], ast.FunctionDef]:
    functions = (each for each in ast.walk(parse(source)) if isinstance(each, ast.FunctionDef))
    return {(f.name, min([f.lineno, *(d.lineno for d in f.decorator_list)])): f for f in functions}


def exits_after(positions: Iterable[Position]) -> bool:
    """Return whether a call that may exit with code 0 is at or after one of the positions."""
    return any(
        isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("sys.exit", "exit", "SystemExit")
        and not any(getattr(code, "value", None) for code in node.args)
        and node.lineno >= each.line
        for each in positions
        if is_the_scripts(each.code.co_filename)
        for node in _nodes(each.code) or ()
    )


def _nodes(code: CodeType) -> list[ast.AST] | None:
    tree = parse(source_of(code))
    return list(ast.walk(tree)) if tree.body else None


@functools.lru_cache(maxsize=1)
def _end_offset(statement: Position) -> int:
    instructions = dis.get_instructions(statement.code)
    return next(int(each.argval) for each in instructions if each.offset == statement.offset)


def _for_node(statement: Position) -> ast.For | None:
    for node in _nodes(statement.code) or ():
        if isinstance(node, ast.For) and node.lineno <= statement.line <= (
            node.iter.end_lineno or 0
        ):
            return node
    return None


def _body(statement: Position) -> list[ast.stmt]:
    return node.body if (node := _for_node(statement)) else []


def _guarded_statements(node: ast.AST) -> list[ast.stmt]:
    suppresses = isinstance(node, ast.With) and any(
        word in ast.unparse(item) for item in node.items for word in ("suppress", "catch")
    )
    return getattr(node, "body", []) if suppresses or getattr(node, "handlers", None) else []


def _is_raising(frame: FrameType) -> bool:
    """An exception is hidden from finalizers, but its traceback already refers to the frame."""
    return any(
        isinstance(each, TracebackType)
        and each.tb_frame is frame
        and each.tb_lasti == frame.f_lasti
        for each in gc.get_referrers(frame)
    )


def _is_wrapper(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name == "__next__"


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _is_being_closed(frame: FrameType) -> bool:
    # From Python 3.13 on, a suspended generator is shown at the instruction after its `yield`.
    after_yield = sys.version_info >= (3, 13) and _instruction(frame, back=1) == "YIELD_VALUE"
    return _is_generator(frame) and (_instruction(frame) in _SUSPENDED or after_yield)


def _offset(frame: FrameType) -> int:
    """While a frame waits for a Python function, it may be shown at its instruction's cache."""
    code, offset = frame.f_code.co_code, max(frame.f_lasti, 0)
    while offset and dis.opname[code[offset]] == "CACHE":
        offset -= 2
    return offset


def _instruction(frame: FrameType, back: int = 0) -> str:
    return dis.opname[frame.f_code.co_code[max(_offset(frame) - 2 * back, 0)]]
