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
    """Registers `method` to be called when the script enters its loop around `job.advance()`.

    It applies to the `join` that is under way. The call is not made for a loop over `job.steps()`,
    under a debugger, or if the script's source cannot be read.
    """
    _listeners_for_next_join.append(weakref.WeakMethod(method))


def joined(job: Any) -> None:
    """Starts tracing the script's lines after `join`, to notice when its training loop begins.

    It does nothing unless `watch` has registered a callback. A script that loops over `job.steps()`
    is traced only if its run has already finished, since it may then skip the loop.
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
    """The line numbers of one function's loops, and of its last call that leads to a step.

    A call leads to a step if it reaches `job.advance()` or `job.steps()`. A module's top level
    counts as a function.
    """

    loops: list[range]
    """The lines of each `for` or `while` loop."""
    own_loops: list[range]
    """The lines of each loop that leads to a call of `job.advance()`."""
    last_line: int
    """The last line that leads to `job.advance()` or `job.steps()`, or 0 if there is none."""


class _Tracer:
    """Detects, as a `sys.settrace` function, the moment when the script enters its training loop.

    It then runs the callbacks registered with `watch`, and uninstalls itself. At the latest it does
    so at the first call of `job.advance()` or `job.steps()`, so that it slows no later step.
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
        """Turns on `sys.settrace`, also for the script's functions that are already running."""
        for frame in frames.stack(sys._getframe()):
            frame.f_trace = self._tracer_for(frame.f_code)
        sys.settrace(self)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Tells Python, at each function call, whether to trace that function line by line.

        It returns the callback for the lines, or `None`. A call of `job.advance()` or `job.steps()`
        ends all tracing.
        """
        if frame.f_code in self._stop_at or self._job() is None:
            return _stop_tracing()
        return self._tracer_for(frame.f_code)

    def _tracer_for(self, code: CodeType) -> Any:
        """Returns the `sys.settrace` line callback if `code` may hold the training loop.

        That is so for a function of the script that calls `job.advance()`, even indirectly. For any
        other code the result is `None`.
        """
        names = (*code.co_names, *code.co_freevars, *code.co_varnames)
        if self._training_names.isdisjoint(names) or not frames.is_script_file(code.co_filename):
            return None
        return self._on_line if self._training_lines(code).last_line else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Checks whether the line about to run is in the training loop, and if so ends tracing.

        It then runs the callbacks registered with `watch`. In a run that has already finished, a
        line past the loop counts too.
        """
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
        """Returns whether the script has called the function in `frame` from inside another loop.

        That outer loop is then the real training loop, and its start has been missed. A loop around
        a function that itself calls `join` does not count.
        """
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
    """Returns the names of the functions in the script that lead to a call such as `advance()`.

    `words` are the method names to look for, and are part of the result. `sources` are the texts of
    the script's files. Indirect calls count.
    """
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
    """Parses a function's source, and returns the lines of its loops and of those that train.

    A loop trains if it calls one of `training_names`, the functions that lead to `job.advance()`.
    """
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
    """Returns the name of the function or method in a call's syntax node, or an empty string."""
    name: str = getattr(call.func, "attr", getattr(call.func, "id", ""))
    # A progress bar's advance() takes arguments, and the job's takes none.
    return "" if name == "advance" and call.args else name


def _lines(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
