"""Reads from a script's source which objects some of its statements would change or call.

Nothing is run. Names are looked up in the running frame, and calls are followed into the script's
own functions. What cannot be determined that way is left out.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch

from laststep._loop import frames
from laststep.torch._introspection import script

_CHANGING_METHODS = frozenset({"step", "update", "update_parameters", "append", "extend", "add"})
_DEEPEST_CALL = 4


@dataclass
class Scope:
    """Maps the names in one function to the objects that they may refer to."""

    file: str
    values: Mapping[str, Any]
    bound: dict[str, list[Any]] = field(default_factory=dict)
    """What the source assigns to each name. A collection stands for its elements."""

    @classmethod
    def of(cls, frame: FrameType) -> Scope:
        """Returns the scope of a running function."""
        return cls(frame.f_code.co_filename, {**frame.f_globals, **script.variables(frame)})

    def objects(self, expression: ast.expr) -> list[Any]:
        """Returns the live objects that an expression in the script's source may refer to.

        `x[i]`, `x.data`, `x.parameters()` and `x.buffers()` all give `x`, since a change to any of
        them changes `x`.
        """
        if isinstance(expression, ast.Name):
            known = [self.values[expression.id]] if expression.id in self.values else []
            return self.bound.get(expression.id, known)
        if isinstance(expression, ast.Subscript):
            return self.objects(expression.value)
        if isinstance(expression, ast.Call) and _is_method(expression, "parameters", "buffers"):
            return self.objects(expression.func.value)  # type: ignore[attr-defined]
        if not isinstance(expression, ast.Attribute):
            return []
        owners = self.objects(expression.value)
        if expression.attr == "data":
            return owners
        return [found for each in owners for found in _attribute(each, expression.attr)]

    def bind(self, target: ast.expr, value: ast.expr) -> None:
        """Records that the names in `target` now refer to the objects of the expression `value`.

        The two are the sides of `target = value`, or of `for target in value`.
        """
        if isinstance(target, ast.Name):
            self.bound[target.id] = self.objects(value)
        elif isinstance(target, ast.Tuple):
            is_zip = isinstance(value, ast.Call) and getattr(value.func, "id", None) == "zip"
            parts = getattr(value, "args" if is_zip else "elts", [])
            for at, each in enumerate(target.elts):
                self.bind(each, parts[at] if at < len(parts) else ast.Constant(None))


def walk(nodes: Iterable[ast.AST], scope: Scope, depth: int = 0) -> Iterator[tuple[ast.AST, Scope]]:
    """Yields each syntax node with its scope, and follows calls into the script's own functions."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            continue
        yield node, scope
        if isinstance(node, ast.For):
            scope.bind(node.target, node.iter)
        yield from walk(ast.iter_child_nodes(node), scope, depth)
        if isinstance(node, ast.Assign):
            for target in node.targets:
                scope.bind(target, node.value)
        elif isinstance(node, ast.Call) and depth < _DEEPEST_CALL:
            for callee in scope.objects(node.func):
                if entered := _enter(callee, node, scope):
                    yield from walk(*entered, depth + 1)


def changed_by(node: ast.AST, scope: Scope) -> ast.expr | None:
    """Returns the expression for the object that a call or assignment changes in place, if any."""
    if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        # A gradient that an optimizer has used is not saved.
        return None if getattr(node, "attr", None) == "grad" else node.value
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        in_place = any(isinstance(x, torch.Tensor | list) for x in scope.objects(node.target))
        return node.target if in_place else None
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        name = node.func.attr
        if name in _CHANGING_METHODS or (name.endswith("_") and not name.startswith("_")):
            return node.func.value
    return None


def _is_method(call: ast.Call, *names: str) -> bool:
    """Returns whether the syntax node `call` calls a method whose name is one of `names`."""
    return getattr(call.func, "attr", None) in names


def _attribute(owner: Any, name: str) -> list[Any]:
    """Returns a list with the attribute's value, or an empty list if reading it would run code."""
    if isinstance(owner, torch.nn.Module):
        for table in ("_modules", "_parameters", "_buffers"):
            if name in vars(owner).get(table, ()):
                return [vars(owner)[table][name]]
    try:
        found = inspect.getattr_static(owner, name)
    except AttributeError:
        return []
    is_method = (
        type(found) is FunctionType and inspect.getattr_static(type(owner), name, 0) is found
    )
    return [MethodType(found, owner) if is_method else found]


def _enter(callee: Any, call: ast.Call, scope: Scope) -> tuple[list[ast.stmt], Scope] | None:
    """Returns the statements of the function `callee`, with a `Scope` for its arguments and names.

    `call` is the syntax node that calls it from `scope`. The result is `None` unless the function
    is part of the training script and its source can be found.
    """
    if type(callee) not in (FunctionType, MethodType):
        return None
    function = inspect.unwrap(getattr(callee, "__func__", callee))
    code = getattr(function, "__code__", None)
    if code is None or not frames.is_script_file(code.co_filename):
        return None
    if (definition := frames.definition(code)) is None:
        return None
    values = dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            values[name] = cell.cell_contents
    given = [[callee.__self__]] if type(callee) is MethodType else []
    given += map(scope.objects, call.args)
    bound: dict[str, list[Any]] = {name: [] for name in code.co_varnames + code.co_cellvars}
    bound |= zip(code.co_varnames[: code.co_argcount], given, strict=False)
    bound |= {each.arg: scope.objects(each.value) for each in call.keywords if each.arg}
    return definition.body, Scope(code.co_filename, values, bound)
