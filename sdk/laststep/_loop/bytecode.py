"""Reads the script's bytecode and syntax tree, to tell how it has left its training loop.

Python tells an iterator nothing when a loop ends early: it only drops it, and does so in the same
way for `break`, for an exhausted `zip` and for an exception. The first two need a final checkpoint.
One after an exception would hold half a step, so whatever cannot be told apart here counts as an
exception.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType, TracebackType
from typing import Literal

from laststep import _heap
from laststep._loop.frames import (
    Position,
    instruction_offset,
    is_script_file,
    parse,
    position,
    source_of,
    stack,
)

Departure = Literal["break", "exhausted"]
"""How a loop ended without an exception: by `break` or `return`, or by running out of items."""
_ASKS_FOR_ITEM = {"FOR_ITER", "SEND", "YIELD_FROM"}
_DISCARDS_ITERATOR = {"POP_TOP", "POP_ITER"}
_SUSPENDED = {"YIELD_VALUE", "YIELD_FROM", "RESUME"}
_LOOPS = (ast.For, ast.While)


def is_plain_for(frame: FrameType) -> bool:
    """Returns whether `frame` is starting a `for` loop directly, with no wrapper such as `zip`."""
    return _instruction(frame) == "GET_ITER" and not _is_generator(frame)


def for_statement(frame: FrameType | None) -> Position | None:
    """Returns the `for` statement that is asking an iterator for an item, or `None`.

    The search starts at `frame`, and skips the generators and `__next__` methods in between.
    """
    for caller in stack(frame):
        if not _is_wrapper(caller.f_code):
            return position(caller) if _instruction(caller) == "FOR_ITER" else None
    return None


def departure(frame: FrameType | None, asked_from: Iterable[Position]) -> Departure | None:
    """Returns how the script is leaving its loop, or `None` if an exception may be the cause.

    Call it while the iterator of `job.steps()` is being freed, with the frame that frees it.
    `asked_from` is the call stack from which the loop fetches its steps.

    The frame's current instruction gives the answer. One that fetches an item means that a wrapper
    such as `zip` has run out, unless the fetch raised. One that discards the iterator means a
    `break` or a `return`, unless it follows the loop's normal end.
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


def ended_before_first_step(frame: FrameType | None, creators: Iterable[Position]) -> bool:
    """Returns whether the script's loop has ended without ever asking `job.steps()` for a step.

    That happens in `zip(loader, job.steps())` if the loader is empty. `frame` is the frame that
    frees the steps' iterator, and `creators` is the call stack that called `job.steps()`.
    """
    if frame is None or not any(each.is_in(frame) for each in creators):
        return False
    return departure(frame, [position(frame)]) == "exhausted"


def is_outside(statement: Position, frame: FrameType) -> bool:
    """Returns whether execution has moved past the body of the `for` loop at `statement`.

    `frame` is the frame that runs now. A function that the loop's body has called is inside the
    loop.
    """
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    if (owner := next(filter(statement.is_in, callers), None)) is None:
        return not statement.code.co_flags & inspect.CO_COROUTINE  # which may be suspended
    # The file may have been edited, and the compiler may move parts of the body: both must agree.
    if statement.offset <= instruction_offset(owner) < _end_offset(statement):
        return False
    body = _body(statement)
    return bool(body) and not statement.line <= owner.f_lineno <= (body[-1].end_lineno or 0)


def has_break(statement: Position) -> bool:
    """Returns whether the body of the `for` `statement` may contain a `break` or a `return`."""
    nodes = [inner for part in _body(statement) for inner in ast.walk(part)]
    return not nodes or any(isinstance(node, (ast.Break, ast.Return)) for node in nodes)


def has_returned(frame: FrameType) -> bool:
    """Returns whether a finished frame ran to its end, rather than being ended by an exception."""
    return _instruction(frame).startswith("RETURN_")


def may_swallow_exception(positions: Iterable[Position]) -> bool:
    """Returns whether the script could catch an exception from its training loop and go on.

    `positions` is the loop's call stack. The answer is yes if a `try` with an `except` surrounds
    one of these calls or any loop in their source files, or if such a file cannot be read.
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


def exits_after(positions: Iterable[Position]) -> bool:
    """Returns whether the script has a call such as `sys.exit(0)` at or below its training loop.

    `positions` is the loop's call stack. Each of its source files is searched from that line on.
    """
    return any(
        isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("sys.exit", "exit", "SystemExit")
        and not any(getattr(code, "value", None) for code in node.args)
        and node.lineno >= each.line
        for each in positions
        if is_script_file(each.code.co_filename)
        for node in _nodes(each.code) or ()
    )


def _nodes(code: CodeType) -> list[ast.AST] | None:
    """Returns all syntax nodes of the file that `code` is from, or `None` if it cannot be read."""
    tree = parse(source_of(code))
    return list(ast.walk(tree)) if tree.body else None


@functools.lru_cache(maxsize=1)
def _end_offset(statement: Position) -> int:
    """Returns the offset that a `for` statement jumps to when its iterator is exhausted."""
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
    """Returns the body of a `try` or a `with` that catches exceptions, or `[]` for other nodes."""
    suppresses = isinstance(node, ast.With) and any(
        word in ast.unparse(item) for item in node.items for word in ("suppress", "catch")
    )
    return getattr(node, "body", []) if suppresses or getattr(node, "handlers", None) else []


def _is_raising(frame: FrameType) -> bool:
    """Returns whether an exception is passing through `frame` at its current instruction."""
    # The exception is hidden from finalizers, but its traceback already refers to the frame.
    return any(
        each.tb_frame is frame and each.tb_lasti == frame.f_lasti
        for each in _heap.referrers([TracebackType], frame)
    )


def _is_wrapper(code: CodeType) -> bool:
    """Returns whether `code` passes items on to a loop, as a generator or a `__next__` does."""
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name == "__next__"


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _is_being_closed(frame: FrameType) -> bool:
    """Returns whether `frame` belongs to a generator that is being closed at a `yield`."""
    # From Python 3.13 on, a suspended generator is shown at the instruction after its `yield`.
    after_yield = sys.version_info >= (3, 13) and _instruction(frame, back=1) == "YIELD_VALUE"
    return _is_generator(frame) and (_instruction(frame) in _SUSPENDED or after_yield)


def _instruction(frame: FrameType, back: int = 0) -> str:
    """Returns the opcode name of the frame's current instruction, or of the one `back` earlier."""
    return dis.opname[frame.f_code.co_code[max(instruction_offset(frame) - 2 * back, 0)]]
