"""Reads the Python call stack, and the source files of the script that is running."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType, ModuleType

_LIBRARY_FOLDERS = (
    f"{Path(ast.__file__).parent}/",
    *(f"{Path(__file__).parents[2] / package}/" for package in ("laststep", "laststep_common")),
)
"""The folders of the standard library and of laststep's packages."""


@dataclass(frozen=True)
class Position:
    """The bytecode instruction and the line that a stack frame was executing at some moment.

    It does not hold the frame, which would keep the frame's variables alive.
    """

    frame_id: int
    code: CodeType
    offset: int
    line: int

    def is_in(self, frame: FrameType) -> bool:
        """Returns whether this position was taken from `frame`."""
        return id(frame) == self.frame_id and frame.f_code is self.code

    def is_at(self, frame: FrameType) -> bool:
        """Returns whether `frame` is the frame of this position, and is at the same instruction."""
        return self.is_in(frame) and instruction_offset(frame) == self.offset


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields `frame` and its callers, up to the top level of the nearest module."""
    while frame is not None:
        yield frame
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back


def position(frame: FrameType) -> Position:
    """Returns the position at which `frame` stands now."""
    return Position(id(frame), frame.f_code, instruction_offset(frame), frame.f_lineno)


def source_of(code: CodeType) -> str:
    """Returns the text of the file that `code` is from, or an empty string if it cannot be read."""
    return "".join(linecache.getlines(code.co_filename))


def is_script_file(file: str) -> bool:
    """Returns whether a file is the user's own, and not part of Python or of a package."""
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return file.endswith(".py") and not (is_installed or file.startswith(_LIBRARY_FOLDERS))


def script_sources() -> list[str]:
    """Returns the text of each of the script's own files that is running or has been imported."""
    # Not getattr(), which would make a lazy module import itself.
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    files = {object.__getattribute__(each, "__dict__").get("__file__") for each in modules}
    files |= {each.f_code.co_filename for each in stack(sys._getframe())}
    own = (each for each in files if isinstance(each, str) and is_script_file(each))
    return ["".join(linecache.getlines(each)) for each in own]


@functools.lru_cache(maxsize=64)
def parse(source: str) -> ast.Module:
    """Returns the syntax tree of `source`, or an empty module if it is not valid Python."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has been edited since it was imported
        return ast.Module([], [])


def definition(code: CodeType) -> ast.FunctionDef | None:
    """Returns the `def` statement that `code` was compiled from, or `None` if it cannot be read."""
    return _definitions(source_of(code)).get((code.co_name, code.co_firstlineno))


@functools.lru_cache(maxsize=64)
def _definitions(source: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """Returns the `def` statements in `source`, by their name and first line."""
    functions = (each for each in ast.walk(parse(source)) if isinstance(each, ast.FunctionDef))
    return {(f.name, min([f.lineno, *(d.lineno for d in f.decorator_list)])): f for f in functions}


def instruction_offset(frame: FrameType) -> int:
    """Returns the offset in the bytecode of the instruction that `frame` is executing."""
    # While a frame waits for a Python function, it may be shown at its instruction's cache.
    code, offset = frame.f_code.co_code, max(frame.f_lasti, 0)
    while offset and dis.opname[code[offset]] == "CACHE":
        offset -= 2
    return offset
