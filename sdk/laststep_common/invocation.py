"""Parses a `python` command line, to find what a rank forked for `spec.preload` must run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

PYTHON = re.compile(r"python[0-9.]*t?")
SHELLS = {"sh", "ash", "bash", "dash", "zsh"}
ENVIRONMENT_MANAGERS = {"uv", "poetry", "pdm", "pipenv", "pixi", "conda", "mamba", "micromamba"}
# -E and -I would hide the library. The others ask for something else than running a program.
_OPTION = re.compile(r"-(?=.)([bBdOPqRsSuv]*)(?:([cmWX])(.*))?", re.DOTALL)


class NotForkable(Exception):
    """An error that says why ranks cannot be forked for `spec.preload`, and must start afresh."""


@dataclass(frozen=True)
class Invocation:
    """A `python` command line, split into the interpreter, what it runs, and the arguments."""

    interpreter: list[str]
    """The Python executable, followed by its options."""
    kind: Literal["script", "-m", "-c"]
    target: str
    """The script's path, the module's name or the code, as `kind` says."""
    arguments: list[str]

    @property
    def argv(self) -> list[str]:
        """The value that Python gives `sys.argv` before it runs the target."""
        return [self.target if self.kind == "script" else self.kind, *self.arguments]


def parse(command: Sequence[str]) -> Invocation:
    """Splits a command as Python would. Raises `NotForkable` if a forked rank could not run it."""
    program, words = command[0], iter(command[1:])
    if not PYTHON.fullmatch(PurePath(program).name):
        raise NotForkable(f"the command starts with {program}, and preload needs it to be python")
    interpreter = [program]
    for word in words:
        if not word.startswith("-"):
            return Invocation(interpreter, "script", word, list(words))
        if not (option := _OPTION.fullmatch(word)):
            raise NotForkable(f"preload does not work with python {word}")
        flags, letter, value = option.groups()
        interpreter += [f"-{flags}"] if flags else []
        if letter and not value and (value := next(words, None)) is None:
            break
        if letter in ("c", "m"):
            return Invocation(interpreter, "-c" if letter == "c" else "-m", value, list(words))
        interpreter += [f"-{letter}", value] if letter else []
    raise NotForkable("the command gives python nothing to run")
