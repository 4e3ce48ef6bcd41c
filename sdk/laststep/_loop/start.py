"""Detects when a script reaches its loop around `job.advance()`, or skips it in a finished run.

What a script does between `join` and its loop is done again at every start, so a state restores its
random number generators only when the loop begins. `job.steps()` says when that is. A loop around
`job.advance()` does not, so the script's lines are traced from `join` until it gets there.
"""

from __future__ import annotations

import ast
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from laststep._loop import frames

_listeners_for_next_join: list[weakref.WeakMethod[Callable[[], None]]] = []


def watch(method: Callable[[], None]) -> None:
    """Has `method` called when the script's loop around `job.advance()` begins, after this `join`.

    It is not called for `job.steps()`, under a debugger, or if the loop's source cannot be read.
    """
    _listeners_for_next_join.append(weakref.WeakMethod(method))


def joined(job: Any) -> None:
    """Starts tracing the script to find its loop's start, if `watch` has registered a method.

    `join` calls this. A script whose loop is `job.steps()` is traced only if its run is finished.
    """
    listeners, _listeners_for_next_join[:] = list(_listeners_for_next_join), []
    _stop_tracing()
    if not listeners or sys.gettrace() is not None:
        return
    words = ("advance", "steps") if job.done else ("advance",)
    sources = [each for each in frames.script_sources() if any(f".{w}(" in each for w in words)]
    if sources:
        _Tracer(job, listeners, _functions_that_call(words, sources)).start()


@dataclass(frozen=True)
class _TrainingLines:
    """The line numbers of the loops and training calls in one function, or a module's top level."""

    loops: list[range]
    """The lines of each `for` or `while` loop."""
    own_loops: list[range]
    """The lines of each loop that leads to a call of `job.advance()`."""
    last_line: int
    """The last line that leads to `job.advance()` or `job.steps()`, or 0 if there is none."""


class _Tracer:
    """A `sys.settrace` function that detects the first line of the script's training loop.

    It then calls the methods that were given to `watch`. It removes itself then, or at the first
    call of `job.advance()` or `job.steps()`, so no training step runs under it.
    """

    def __init__(self, job: Any, listeners: list[Any], training_names: frozenset[str]) -> None:
        self._job, self._listeners, self._training_names = (
            weakref.ref(job),
            listeners,
            training_names,
        )
        self._done = job.done
        self._stop_at = {getattr(type(job), name).__code__ for name in ("advance", "steps")}
        self._around_join = [frames.position(each) for each in frames.stack(sys._getframe())]
        self._lines_by_code: dict[CodeType, _TrainingLines] = {}

    def start(self) -> None:
        """Installs the tracer, also in the frames that are already running."""
        for frame in frames.stack(sys._getframe()):
            frame.f_trace = self._tracer_for(frame.f_code)
        sys.settrace(self)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Returns the line tracer for a function that is being called, or `None` to skip it."""
        if frame.f_code in self._stop_at or self._job() is None:
            return _stop_tracing()
        return self._tracer_for(frame.f_code)

    def _tracer_for(self, code: CodeType) -> Any:
        """Returns the line tracer for script code that leads to a training step, or else `None`."""
        names = (*code.co_names, *code.co_freevars, *code.co_varnames)
        if self._training_names.isdisjoint(names) or not frames.is_script_file(code.co_filename):
            return None
        return self._on_line if self._training_lines(code).last_line else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Stops tracing and calls the methods given to `watch`, on a line in or past the loop."""
        active: object = sys.gettrace()
        if active is not self:
            return None
        layout, line = self._training_lines(frame.f_code), frame.f_lineno
        has_passed = self._done and (event == "return" or line > layout.last_line)
        if not (has_passed or any(line in each for each in layout.own_loops)):
            return self._on_line
        is_inner = self._is_called_in_a_loop(frame)
        _stop_tracing()
        for listener in () if is_inner else self._listeners:
            if method := listener():
                method()
        return None

    def _is_called_in_a_loop(self, frame: FrameType) -> bool:
        """Returns whether training began earlier, in an outer loop that was not recognized."""
        return any(
            caller.f_lineno in lines
            for caller in list(frames.stack(frame))[1:]
            if frames.is_script_file(caller.f_code.co_filename)
            and not any(each.is_at(caller) for each in self._around_join)
            for lines in self._training_lines(caller.f_code).loops
        )

    def _training_lines(self, code: CodeType) -> _TrainingLines:
        if code not in self._lines_by_code:
            self._lines_by_code[code] = _training_lines(code, self._training_names)
        return self._lines_by_code[code]


def _stop_tracing() -> None:
    """Removes the tracer from this thread and its frames, unless another tool has replaced it."""
    if isinstance(sys.gettrace(), _Tracer):
        sys.settrace(None)
        for frame in frames.stack(sys._getframe()):
            frame.f_trace = None


os.register_at_fork(after_in_child=_stop_tracing)


def _functions_that_call(words: tuple[str, ...], sources: list[str]) -> frozenset[str]:
    """Returns `words`, and the names of all functions that call one of them, even indirectly."""
    functions = [each for source in sources for each in _calls_by_function(source)]
    found = set(words)
    while more := {name for name, calls in functions if calls & found} - found:
        found |= more
    # Each class has such methods, so their names would match anything.
    return frozenset(each for each in found if not each.startswith("__"))


@functools.lru_cache(maxsize=64)
def _calls_by_function(source: str) -> list[tuple[str, set[str]]]:
    nodes = ast.walk(frames.parse(source))
    return [(each.name, _calls(each)) for each in nodes if isinstance(each, ast.FunctionDef)]


def _training_lines(code: CodeType, training_names: frozenset[str]) -> _TrainingLines:
    """Finds the loops in the source of `code`, and those that call one of `training_names`."""
    is_module = code.co_name == "<module>"
    scope = frames.parse(frames.source_of(code)) if is_module else frames.definition(code)
    nodes = list(_own_nodes(scope)) if scope else []
    loops = [each for each in nodes if isinstance(each, ast.For | ast.While)]
    training = [each for each in loops if _calls(each) & training_names]
    calls = [each for each in nodes if isinstance(each, ast.Call) and _name(each) in training_names]
    return _TrainingLines(
        [_lines(each) for each in loops],
        [_lines(each) for each in training if "steps" not in _calls(each)],
        max((each.end_lineno or 0 for each in [*training, *calls]), default=0),
    )


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yields the syntax nodes in `scope`, except those of nested functions."""
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, ast.FunctionDef):
            yield child
            yield from _own_nodes(child)


def _calls(node: ast.AST) -> set[str]:
    return {_name(each) for each in _own_nodes(node) if isinstance(each, ast.Call)}


def _name(call: ast.Call) -> str:
    """Returns the name of the function or method that `call` calls, or an empty string."""
    name: str = getattr(call.func, "attr", getattr(call.func, "id", ""))
    # A progress bar's advance() takes arguments, and the job's takes none.
    return "" if name == "advance" and call.args else name


def _lines(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
