"""Defines the entries of the job's timeline, `status.chronicle`, and their stored form.

Each entry is stored as one line of words, in the order of its fields, which takes a third of the
space of a JSON object. Only the last field may hold spaces. Times are seconds since the epoch.
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple, TypeVar


class Span(NamedTuple):
    """A timeline entry for one attempt, or for several consecutive attempts that were merged."""

    first: int
    """The number of the first attempt in the entry."""
    last: int
    """The number of the last attempt in the entry, which equals `first` unless some were merged."""
    start: float
    training: float
    """When the ranks began to train, or 0 if they have not."""
    end: float
    """When the attempt ended, or 0 while it runs."""
    steps_lost: int
    cause: str


class Saved(NamedTuple):
    """A timeline entry for one save that was committed, was handed over, or has failed."""

    time: float
    attempt: int
    ordinal: int
    """The save's number within its attempt."""
    step: int
    seconds: float
    """How long the save took."""
    outcome: str
    """How the save ended: `committed`, `failed`, or `protected` if it was handed over."""
    reason: str


class NoticeEntry(NamedTuple):
    """A timeline entry for one preemption notice or hint."""

    time: float
    seconds: int
    """How many seconds the notice gave until its deadline."""
    kind: str
    """Which sort of warning this was: `notice` or `hint`."""
    source: str


class Point(NamedTuple):
    """A timeline entry for one reported value of the metric that `laststep report` plots."""

    time: float
    step: int
    value: float


Entry = TypeVar("Entry", Span, Saved, NoticeEntry, Point)


def write(entries: Iterable[Entry]) -> list[str]:
    """Returns the lines in which timeline entries are stored."""
    return [" ".join(map(str, entry)) for entry in entries]


def read(kind: type[Entry], lines: Iterable[str]) -> list[Entry]:
    """Parses stored lines into timeline entries of one kind.

    A line that cannot be parsed is skipped, because a record of the past must never stop a job.
    """
    types, entries = kind.__annotations__.values(), []
    for line in lines:
        words = line.split(" ", len(types) - 1)
        with contextlib.suppress(ValueError):
            entries.append(kind(*(cast(word) for cast, word in zip(types, words, strict=True))))
    return entries
