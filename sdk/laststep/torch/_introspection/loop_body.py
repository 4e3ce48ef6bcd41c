"""Finds the code in a training loop that a resume would skip, or could not continue.

A checkpoint is made inside `advance()`, and a resume begins with the next iteration. So the rest of
that iteration would never run.
"""

from __future__ import annotations

import ast
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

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


def require_advance_last(is_saved: Callable[[Any], bool]) -> None:
    """Raises `UsageError` if the rest of the iteration after `job.advance()` changes an item."""
    for frame, statements in _rest_of_iteration():
        for node, scope in walk(statements, Scope.of(frame)):
            target = changed_by(node, scope)
            if target and any(map(is_saved, scope.objects(target))):
                raise UsageError(
                    f"{_line(node, scope)} changes {ast.unparse(target)} after job.advance(), "
                    "where a resume would skip it: call job.advance() last in the step"
                )


def skipped_by_a_resume() -> str | None:
    """Returns the line after `job.advance()` that a resume from this step would wrongly skip.

    Such a line draws random numbers, or calls `job.stop()` or `job.save()` with arguments. It
    usually runs in few steps, and matters only to a resume from one of those. The result is `None`
    if there is no such line.
    """
    for frame, statements in _rest_of_iteration():
        for node, scope in walk(script.certain_to_run(statements, frame), Scope.of(frame)):
            if isinstance(node, ast.Call) and any(
                _affects_resume(x, node) for x in scope.objects(node.func)
            ):
                return f"{_line(node, scope)}, which calls {ast.unparse(node.func)}()"
    return None


def require_same_optimizers(is_saved: Callable[[Any], bool]) -> None:
    """Raises `UsageError` if the loop puts a new optimizer or scheduler in place of a saved one."""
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
    """Returns what an assignment's target holds now, unless the loop has given it that value."""
    is_alias = isinstance(target, ast.Name) and target.id in scope.bound
    return [] if is_alias or isinstance(target, ast.Subscript) else scope.objects(target)


def _builds_optimizer_or_scheduler(value: ast.expr, scope: Scope) -> bool:
    """Returns whether an expression calls the class of an optimizer or of a scheduler."""
    calls = ((node, at) for node, at in walk([value], scope) if isinstance(node, ast.Call))
    callees = (each for call, at in calls for each in at.objects(call.func))
    return any(isinstance(each, type) and issubclass(each, _STEPPED) for each in callees)


def _rest_of_iteration() -> Iterator[tuple[FrameType, list[ast.stmt]]]:
    """Yields the statements after `job.advance()` in each calling function, up to the loop."""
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


def _affects_resume(callee: Any, call: ast.Call) -> bool:
    """Returns whether a call uses a global generator, stops the job, or saves with arguments."""
    owner, name = getattr(callee, "__self__", None), getattr(callee, "__name__", None)
    if type(owner).__module__ == "laststep.job":
        return name == "stop" or (name == "save" and bool(call.args or call.keywords))
    numpy_random = sys.modules.get("numpy.random")
    if owner is random.random.__self__ or (numpy_random and owner is numpy_random.rand.__self__):  # type: ignore[attr-defined]
        return name not in ("getstate", "get_state")
    is_global = not any(each.arg == "generator" for each in call.keywords)
    return is_global and any(callee is getattr(torch, each) for each in _TORCH_DRAWS)


def _line(node: ast.AST, scope: Scope) -> str:
    """Returns the line number and the file of a syntax node, for a message."""
    return f"line {getattr(node, 'lineno', 0)} of {scope.file}"
