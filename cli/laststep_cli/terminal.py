"""Text on its way to a terminal."""

import contextlib
import re
import sys
from collections.abc import Iterator

import typer

_COLOUR = re.compile("\x1b\\[[0-9;]*[mK]")


class CommandError(Exception):
    """The command cannot do what was asked. The text says why."""


def plain(text: str) -> str:
    """With control characters spelt out, so that a user's text cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_error(message: object) -> None:
    for line in str(message).split("\n"):
        print(f"laststep: {plain(line)}", file=sys.stderr)


def log_line(text: str) -> str:
    """What a terminal would be left showing: no colours, and only a progress bar's last state."""
    last = next((part for part in reversed(text.split("\r")) if part), "")
    return plain(_COLOUR.sub("", last).expandtabs())


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        print_error(error)
        raise typer.Exit(1) from None
