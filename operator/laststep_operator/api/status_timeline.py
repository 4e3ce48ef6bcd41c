"""The entries of `status.chronicle`. Times are seconds since the epoch.

Each is stored as one line of words, in the order of its fields, which takes a third of the room of
an object. Only the last field may hold spaces.
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple, TypeVar


class Span(NamedTuple):
    """An attempt, or several neighbours that have been merged."""

    first: int
    last: int
    start: float
    training: float
    """When its ranks began to train; 0 if they have not."""
    end: float
    """0 while it runs."""
    steps_lost: int
    cause: str


class Saved(NamedTuple):
    time: float
    attempt: int
    ordinal: int
    step: int
    seconds: float
    outcome: str
    """`committed` or `failed`."""
    reason: str


class Noticed(NamedTuple):
    time: float
    seconds: int
    """The time that it gave."""
    kind: str
    """`notice` or `hint`."""
    source: str


class Point(NamedTuple):
    time: float
    step: int
    value: float


Entry = TypeVar("Entry", Span, Saved, Noticed, Point)


def write(entries: Iterable[Entry]) -> list[str]:
    return [" ".join(map(str, entry)) for entry in entries]


def read(kind: type[Entry], lines: Iterable[str]) -> list[Entry]:
    """Passes over a line that it cannot read: a record of the past must never stop a job."""
    types, entries = kind.__annotations__.values(), []
    for line in lines:
        words = line.split(" ", len(types) - 1)
        with contextlib.suppress(ValueError):
            entries.append(kind(*(cast(word) for cast, word in zip(types, words, strict=True))))
    return entries
