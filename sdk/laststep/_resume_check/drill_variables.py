"""Reads the variables that a script carries from step to step, for `laststep drill`.

No state can save a variable that it was not given. A drill finds such a variable by reading the
script's frames, and comparing the values in an undisturbed run and in a preempted one.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import linecache
import random
import sys
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from laststep._loop import frames
from laststep._resume_check import digests
from laststep_common.formats.drill import CARRIED, INDEX

MAX_ENTRIES = 10_000
"""The size above which a container is taken for a dataset, and only its length is read."""
_MODULE = "<module>"


def read(saved: Container[int]) -> dict[str, object]:
    """Returns the values of the script's variables that last from step to step, for a drill.

    Numbers are given as text, and other values as checksums. `saved` holds the `id` of each of the
    model's tensors. Those are left out, since the drill compares the weights separately.
    """
    found: dict[str, object] = {}
    for file, scope, namespace in _namespaces():
        place = Path(file).name if scope == _MODULE else f"{Path(file).name}, {scope}()"
        for name, kind in kinds("".join(linecache.getlines(file)), scope).items():
            for path, value in _attributes(name, namespace.get(name)):
                if path.rpartition(".")[2].startswith("_") or (
                    kind == INDEX and type(value) is not int
                ):
                    continue
                # An array that was donated or freed, for one, raises when it is read.
                with contextlib.suppress(Exception):
                    if (summary := _summary(value, saved)) is not None:
                        found[f"{kind}{path} ({place})"] = summary
    return found


@functools.cache
def kinds(source: str, scope: str) -> dict[str, str]:
    """Classifies the variables that outlive a loop's iteration in the function or module `scope`.

    The target of a `for` loop is an `INDEX`. A name that is only ever set at one depth inside loops
    is computed anew in each iteration, and is left out. Any other is `CARRIED` from step to step.
    """
    depths: dict[str, set[int]] = collections.defaultdict(set)
    targets: set[str] = set()

    def visit(node: ast.AST, depth: int) -> None:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            depths[node.id].add(depth)
        elif isinstance(node, ast.arg):
            depths[node.arg].add(depth)
        elif isinstance(node, ast.For):
            targets.update(n.id for n in ast.walk(node.target) if isinstance(n, ast.Name))
        for child in ast.iter_child_nodes(node):
            if not isinstance(
                child, (ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)
            ):
                visit(child, depth + isinstance(node, (ast.For, ast.While)))

    for node in ast.walk(ast.parse(source)):
        is_function = isinstance(node, ast.FunctionDef) and node.name == scope
        if is_function or (isinstance(node, ast.Module) and scope == _MODULE):
            visit(node, 0)
    return {
        name: INDEX if name in targets else CARRIED
        for name, found in depths.items()
        if name in targets or 0 in found or len(found) > 1
    }


def _namespaces() -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """Yields the file, the scope and the variables of each of the script's running functions."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        file, scope = frame.f_code.co_filename, frame.f_code.co_name
        if frames.is_script_file(file):
            yield file, _MODULE, frame.f_globals
            if scope != _MODULE:
                yield file, scope, frame.f_locals
        frame = frame.f_back


def _attributes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields a variable, or its attributes if it is an instance of a class of the script's."""
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
    if frames.is_script_file(file) and hasattr(value, "__dict__") and not _is_module(value):
        if not name.startswith("_"):
            yield from ((f"{name}.{key}", each) for key, each in list(vars(value).items()))
    else:
        yield name, value


def _is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _summary(value: Any, saved: Container[int]) -> object:
    """Returns a variable's value in a form that a drill can compare, or `None` if there is none.

    A number becomes text, and anything else a checksum. `saved` holds the `id` of each tensor to
    leave out.
    """
    if isinstance(value, (bool, int, float)):
        return repr(value)
    if isinstance(value, collections.deque):
        value = list(value)
    sized = isinstance(value, (list, tuple, dict, set))
    parts: list[Any] = [len(value)] if sized else []
    if not sized or len(value) <= MAX_ENTRIES:
        parts += [part for leaf in digests.leaves(value) for part in _parts(leaf)]
    digest = digests.Digest(part for part in parts if id(part) not in saved)
    return None if digest.empty else digest.value


def _parts(leaf: Any) -> list[Any]:
    """Returns the tensors and numbers to checksum for one object that a script's variable holds.

    A module gives its parameters and buffers, and a random generator its state. A string gives
    nothing, since many strings are paths that differ between runs.
    """
    torch, numpy_random, jax = (sys.modules.get(n) for n in ("torch", "numpy.random", "jax"))
    if _is_module(leaf):
        return [*leaf.parameters(), *leaf.buffers()]
    if isinstance(leaf, random.Random):
        return [hash(leaf.getstate()[1])]
    if torch and isinstance(leaf, torch.Generator):
        return [bytes(leaf.get_state().tolist())]
    if numpy_random and isinstance(leaf, numpy_random.Generator):
        return list(digests.leaves(leaf.bit_generator.state))
    if numpy_random and isinstance(leaf, numpy_random.RandomState):
        return list(digests.leaves(leaf.get_state(legacy=False)))
    if jax and isinstance(leaf, jax.Array):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        return [sys.modules["numpy"].asarray(leaf.addressable_data(0))]
    return [] if isinstance(leaf, str) else [leaf]
