"""Tests that the chaos run's check for lost steps reports real losses and no others."""

import json

import pytest

from tests.chaos.losses import losses, read_attempts

TRAINED = [("started", 0), ("joined", 0), ("written", 5), ("trained", 9)]
KILL = [(2.5, 2.5)]


def reported_losses(folder, first, resumed, fault_spans=(), volume=True):
    """Writes the journals of two attempts, and returns the losses that the check finds."""
    attempts = {"a": first, "b": [("started", 0), ("joined", resumed)]}
    for began, (token, events) in zip((0, 100), attempts.items(), strict=True):
        entries = [
            {"event": event, "step": step, "time": began + index}
            for index, (event, step) in enumerate(events)
        ]
        for rank in 0, 1:
            (folder / f"{token}.{rank}").write_text("".join(json.dumps(e) + "\n" for e in entries))
    return list(losses(read_attempts(folder, 2), fault_spans, volume))


@pytest.mark.parametrize(
    ("resumed", "fault_spans", "volume"), [(9, (), True), (5, KILL, True), (0, KILL, False)]
)
def test_resuming_the_latest_step_that_still_exists_is_no_loss(
    tmp_path, resumed, fault_spans, volume
):
    assert reported_losses(tmp_path, TRAINED, resumed, fault_spans, volume) == []


def test_ending_ranks_that_hold_unsaved_steps_is_a_loss(tmp_path):
    expected = ["all ranks were alive and held step 9, and 5 was resumed"]
    assert reported_losses(tmp_path, TRAINED, 5) == expected
    assert reported_losses(tmp_path, [*TRAINED, ("interrupted", 9)], 5, KILL) == expected


def test_passing_over_a_save_that_all_ranks_wrote_is_a_loss(tmp_path):
    assert reported_losses(tmp_path, TRAINED, 0, KILL) == [
        "the storage held step 5 of all ranks, and 0 was resumed"
    ]


def test_training_on_without_timed_saves_is_a_loss(tmp_path):
    events = [("joined", 0), ("saving", 10), ("saving", 20), ("trained", 99)]
    assert reported_losses(tmp_path, events, 99) == [
        "no timed save was made between the steps 20 and 99"
    ]
