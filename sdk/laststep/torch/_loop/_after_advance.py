"""Finds code that changes a State's item after `job.advance()`, in the same iteration.

A checkpoint is made inside `advance()`, and a resume begins with the next iteration. So the rest of
that iteration would never run.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from laststep.errors import UsageError
from laststep.torch._loop import _script

_CHANGING_METHODS = frozenset({"step", "update", "update_parameters", "append", "extend", "add"})


def require_advance_last(is_saved: Callable[[Any], bool]) -> None:
    """Raise `UsageError` if the loop that is calling `advance()` goes on to change an item."""
    for frame in _script.stack()[:1]:
        variables = {**frame.f_globals, **_script.variables(frame)}
        for statement in _script.after_call_in_iteration(frame, "advance"):
            for node, target in _changes(statement):
                if any(map(is_saved, _objects(target, variables))):
                    raise UsageError(
                        f"line {node.lineno} of {frame.f_code.co_filename} changes "
                        f"{ast.unparse(target)} after job.advance(), where a resume would skip it: "
                        "call job.advance() last in the step"
                    )


def _changes(statement: ast.stmt) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield each call or assignment that changes an object, with the expression for the object."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield node, node.value
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _CHANGING_METHODS:
            yield node, node.func.value  # type: ignore[attr-defined]


def _objects(expression: ast.expr, variables: Mapping[str, Any]) -> list[Any]:
    """Return what a name or a chain of attributes refers to, if that takes no code to find out."""
    if isinstance(expression, ast.Name):
        return [variables[expression.id]] if expression.id in variables else []
    if isinstance(expression, ast.Subscript):
        return _objects(expression.value, variables)
    if not isinstance(expression, ast.Attribute):
        return []
    owners = [getattr(each, "__dict__", {}) for each in _objects(expression.value, variables)]
    return [each[expression.attr] for each in owners if expression.attr in each]
