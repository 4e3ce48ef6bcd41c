"""Finds the code in a training loop that a resume would skip, or could not continue.

A checkpoint is made inside `advance()`, and a resume begins with the next iteration. So the rest of
that iteration would never run.
"""

from __future__ import annotations

import ast
import random
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from laststep._loop import frames
from laststep._runtime import current_job
from laststep.errors import UsageError
from laststep.torch._introspection import script
from laststep.torch._introspection.effects import Scope, changed_by, walk

_STEPPED = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_TORCH_DRAWS = (
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("normal", "bernoulli", "multinomial"),
)


def require_advance_last(is_saved: Callable[[Any], bool], in_use: Collection[str]) -> None:
    """Raises `UsageError` if the loop's body changes saved state after it calls `job.advance()`.

    A resume would skip that code. Saved state is any object for which `is_saved` returns true, and
    the global random number generators named in `in_use`. Code under an `if` counts too, since a
    checkpoint may fall on a step in which it runs.
    """
    for frame, statements in _rest_of_iteration():
        for node, scope in walk(statements, Scope.of(frame)):
            target = changed_by(node, scope)
            if target and any(map(is_saved, scope.objects(target))):
                raise UsageError(
                    f"{_line(node, scope)} changes {ast.unparse(target)} after job.advance(), "
                    "where a resume would skip it: call job.advance() last in the step"
                )
            if not _generators_drawn_by(node, scope).isdisjoint(in_use):
                raise UsageError(
                    f"{_line(node, scope)} {_describe(node)} after job.advance(). That draws from "
                    "a random number generator that training uses, and a resume would skip it: "
                    "move it before job.advance()"
                )


def skipped_by_a_resume() -> str | None:
    """Describes a line that is about to run after `job.advance()`, and that a resume would miss.

    Only a line that draws random numbers, calls `job.stop()`, or calls `job.save()` with arguments
    counts. The result is text for a message, or `None` if this step has no such line.
    """
    for frame, statements in _rest_of_iteration():
        for node, scope in walk(script.certain_to_run(statements, frame), Scope.of(frame)):
            if _generators_drawn_by(node, scope) or _stops_or_saves(node, scope):
                return f"{_line(node, scope)}, which {_describe(node)}"
    return None


def require_same_optimizers(is_saved: Callable[[Any], bool]) -> None:
    """Raises `UsageError` if the training loop's source replaces a saved optimizer or scheduler.

    `is_saved` returns whether the State holds an object. A resume would go back to the old one.
    """
    for frame in _script_frames():
        for node, scope in walk(script.loop_after_join(frame), Scope.of(frame)):
            if not isinstance(node, ast.Assign):
                continue
            old = [each for target in node.targets for each in _assigned_objects(target, scope)]
            old = [each for each in old if isinstance(each, _STEPPED) and is_saved(each)]
            if old and _builds_optimizer_or_scheduler(node.value, scope):
                raise UsageError(
                    f"{_line(node, scope)} replaces the State's {type(old[0]).__name__} during the "
                    "run, and a resume would go back to the first. Build both before "
                    "laststep.join(), add them to the State, and choose one by job.step"
                )


def _assigned_objects(target: ast.expr, scope: Scope) -> list[Any]:
    """Returns the live objects that an assignment to the expression `target` would replace.

    The list is empty for an element such as `x[i]`, and for a name that the code being analyzed has
    already assigned to.
    """
    is_alias = isinstance(target, ast.Name) and target.id in scope.bound
    return [] if is_alias or isinstance(target, ast.Subscript) else scope.objects(target)


def _builds_optimizer_or_scheduler(value: ast.expr, scope: Scope) -> bool:
    """Returns whether an expression calls the class of an optimizer or of a scheduler."""
    calls = ((node, at) for node, at in walk([value], scope) if isinstance(node, ast.Call))
    callees = (each for call, at in calls for each in at.objects(call.func))
    return any(isinstance(each, type) and issubclass(each, _STEPPED) for each in callees)


def _rest_of_iteration() -> Iterator[tuple[FrameType, list[ast.stmt]]]:
    """Yields the statements that the training loop's body still runs after `job.advance()`.

    They come as one list for each stack frame, from the caller of `advance()` out to the function
    that has the loop. Nothing is yielded for a script that uses `job.steps()`.
    """
    found = []
    for frame in () if current_job.counts_its_own_steps() else _script_frames():
        statements, has_loop = script.rest_of_pass(frame)
        found.append((frame, statements))
        if has_loop:
            yield from found
            return


def _script_frames() -> list[FrameType]:
    """Returns the frame that has called laststep, and the script's frames that have led to it."""
    first, *callers = script.stack()
    return [first, *(each for each in callers if frames.is_script_file(each.f_code.co_filename))]


def _stops_or_saves(node: ast.AST, scope: Scope) -> bool:
    """Returns whether a syntax node calls `job.stop`, or `job.save` with arguments."""
    if not isinstance(node, ast.Call):
        return False
    names = {
        each.__name__
        for each in scope.objects(node.func)
        if type(getattr(each, "__self__", None)).__module__ == "laststep.job"
    }
    return "stop" in names or ("save" in names and bool(node.args or node.keywords))


def _generators_drawn_by(node: ast.AST, scope: Scope) -> set[str]:
    """Returns the names of the global generators from which a syntax node may draw."""
    # Each pass over a DataLoader draws a seed for its workers, even if it has none.
    loaders = (each for source in _iterated_by(node) for each in scope.objects(source))
    if any(isinstance(each, DataLoader) and each.generator is None for each in loaders):
        return {"torch"}
    if not isinstance(node, ast.Call):
        return set()
    return {name for each in scope.objects(node.func) for name in _generators_of(each, node)}


def _iterated_by(node: ast.AST) -> list[ast.expr]:
    """Returns the expressions that a loop, or a call of `iter` or `list`, may iterate over.

    For `for pair in enumerate(x)`, those are `enumerate(x)` and `x`.
    """
    if isinstance(node, ast.For | ast.comprehension):
        sources = [node.iter]
    elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("iter", "list"):
        sources = list(node.args)
    else:
        return []
    for each in sources:  # the list grows as wrappers such as `enumerate` are opened
        if isinstance(each, ast.Call) and ast.unparse(each.func) != "len":
            sources += each.args
    return sources


def _generators_of(callee: Any, call: ast.Call) -> tuple[str, ...]:
    """Returns which global random number generators, such as "numpy", a function call may use.

    `callee` is the function, and `call` is the syntax node that calls it.
    """
    owner = getattr(callee, "__self__", None)
    if getattr(callee, "__name__", None) in ("getstate", "get_state"):
        return ()
    if owner is random.random.__self__:  # type: ignore[attr-defined]
        return ("python",)
    if (numpy_random := sys.modules.get("numpy.random")) and owner is numpy_random.rand.__self__:
        return ("numpy",)
    is_global = not any(each.arg == "generator" for each in call.keywords)
    is_draw = any(callee is getattr(torch, each) for each in _TORCH_DRAWS)
    return ("torch", "cuda") if is_global and is_draw else ()


def _describe(node: ast.AST) -> str:
    """Returns what a call or a loop does, in words for a message."""
    if isinstance(node, ast.Call) and not _iterated_by(node):
        return f"calls {ast.unparse(node.func)}()"
    return f"iterates over {ast.unparse(_iterated_by(node)[0])}"


def _line(node: ast.AST, scope: Scope) -> str:
    """Returns the line number and the file of a syntax node, for a message."""
    located = node.iter if isinstance(node, ast.comprehension) else node
    return f"line {getattr(located, 'lineno', 0)} of {scope.file}"
