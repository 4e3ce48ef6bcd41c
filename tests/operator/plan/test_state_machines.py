"""Tests the transition tables of a handover and of an attempt's life."""

import pytest

from laststep_store.schema import attempt_lifecycle, handover
from laststep_store.schema.handover import Event, State

TABLES = {"handover": handover.TRANSITIONS, "attempt": attempt_lifecycle.TRANSITIONS}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_table_uses_every_state_and_event_and_has_no_ambiguous_row(table):
    states, events = type(table[0].source), type(table[0].event)
    assert {table[0].source, *(row.target for row in table)} == set(states)
    assert {row.event for row in table} == set(events)
    assert len({(row.source, row.event) for row in table}) == len(table)


@pytest.mark.parametrize(
    ("before", "events", "after"),
    [
        (State.IDLE, {Event.NOTICE, Event.NO_REASON_TO_SWITCH}, State.WAITING),
        (State.IDLE, {Event.NOTICE, Event.HANDOVER_IMPOSSIBLE}, State.SWITCHING),
        (State.IDLE, {Event.NOTICE_WITHDRAWN, Event.ATTEMPT_ENDING}, State.IDLE),
        (State.SWITCHING, {Event.NOTICE, Event.NO_REASON_TO_SWITCH}, State.WAITING),
        (State.SWITCHING, {Event.NOTICE_WITHDRAWN}, State.IDLE),
        (State.SWITCHING, {Event.NOTICE_WITHDRAWN, Event.ATTEMPT_ENDING}, State.STOPPING),
    ],
)
def test_a_handover_takes_the_first_matching_row_until_none_matches(before, events, after):
    assert handover.advance(before, events) is after
