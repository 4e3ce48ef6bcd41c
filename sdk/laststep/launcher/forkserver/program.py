"""Runs the command's program in this interpreter, as if Python had been started for it."""

from __future__ import annotations

import builtins
import runpy
import sys
import types
from collections.abc import Sequence
from importlib.machinery import BuiltinImporter, SourceFileLoader
from pathlib import Path

from laststep_common import invocation
from laststep_common.invocation import Invocation, NotForkable


def prepare(command_line: Invocation) -> None:
    """Sets up `__main__`, `sys.path` and `sys.argv` as Python would for the command.

    Call it before the imports, which may read the path and the arguments, or keep a reference to
    `__main__`. Raises `NotForkable` if the script is not a file of Python source.
    """
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    first = str(Path.cwd()) if command_line.kind == "-m" else ""
    if command_line.kind == "script":
        script = Path(command_line.target)
        if not script.is_file() or script.suffix in (".pyc", ".pyz", ".zip"):
            raise NotForkable(f"{command_line.target} is not a file of Python source")
        path = (
            command_line.target if script.is_absolute() else f"{Path.cwd()}/{command_line.target}"
        )
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        first = str(script.resolve().parent)
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, first)
    sys.modules["__main__"] = main
    sys.argv[:] = command_line.argv


def run(command: Sequence[str]) -> None:
    """Runs the command's script, module (`-m`) or code (`-c`) as `__main__`."""
    command_line, main = invocation.parse(command), vars(sys.modules["__main__"])
    sys.argv[:], sys.orig_argv = command_line.argv, list(command)
    _invalidate_missing_paths()
    if command_line.kind == "-m":
        runpy._run_module_as_main(command_line.target)  # type: ignore[attr-defined]
    elif command_line.kind == "-c":
        exec(compile(command_line.target, "<string>", "exec", dont_inherit=True), main)
    else:
        path = main["__file__"]
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), main)


def _invalidate_missing_paths() -> None:
    """Makes Python look again for the `sys.path` entries that did not exist during the imports."""
    for folder, finder in list(sys.path_importer_cache.items()):
        if finder is None:
            del sys.path_importer_cache[folder]
