"""Prints errors, and makes text from jobs and clusters safe to show in a terminal."""

import contextlib
import re
import sys
from collections.abc import Iterator

import typer

_COLOUR = re.compile("\x1b\\[[0-9;]*[mK]")


class CommandError(Exception):
    """An error that ends the command with status 1. Its message is printed for the user."""


def plain(text: str) -> str:
    """Returns the text with its control characters escaped, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_error(message: object) -> None:
    """Prints a message to standard error, with `laststep:` before each line."""
    for line in str(message).split("\n"):
        print(f"laststep: {plain(line)}", file=sys.stderr)


def log_line(text: str) -> str:
    """Returns a log line without colours, and with only the last state of any progress bar."""
    last = next((part for part in reversed(text.split("\r")) if part), "")
    return plain(_COLOUR.sub("", last).expandtabs())


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Prints a `CommandError` that its block raises, and exits with status 1."""
    try:
        yield
    except CommandError as error:
        print_error(error)
        raise typer.Exit(1) from None
