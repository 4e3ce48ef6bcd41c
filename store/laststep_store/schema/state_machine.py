"""Runs the transition tables of `attempt_lifecycle` and `handover`."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

StateT = TypeVar("StateT", bound=Enum)
EventT = TypeVar("EventT", bound=Enum)


@dataclass(frozen=True)
class Transition(Generic[StateT, EventT]):
    """A row of a transition table, which says that `event` leads from `source` to `target`."""

    source: StateT
    event: EventT
    target: StateT
    label: str
    """The text on this transition's arrow in the manual's state diagram."""


def advance(
    table: Sequence[Transition[StateT, EventT]], state: StateT, events: Container[EventT]
) -> StateT:
    """Returns the state that is reached from `state` when all of `events` hold at once.

    The first row that matches the state and one of the events is taken, so the order of the rows
    is their priority. That is repeated from the new state until no row matches. An event for which
    a state has no row is ignored there. No state is entered twice, so the loop always ends.
    """
    visited = {state}
    while True:
        row = next((row for row in table if row.source is state and row.event in events), None)
        if row is None or row.target in visited:
            return state
        state = row.target
        visited.add(state)
