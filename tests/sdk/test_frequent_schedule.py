"""A rank's schedule of frequent saves: their steps, their cost, and which one is protected."""

import pytest

from laststep._runtime.frequent_schedule import FrequentSchedule
from laststep_common.protocol.messages import Save, SaveResult


def run(intervals, steps, stall=0.0, slowdown=0.0, copies=True, runs_ahead=False):
    """Trains steps of 1 s. Each save stalls, and slows the next step down. Returns what it saw."""
    schedule, now, saves, protected = FrequentSchedule(), 0.0, [], {}
    schedule.runs_ahead = runs_ahead
    for step in range(1, steps + 1):
        now += 1 + (slowdown if step - 1 in saves else 0)
        if step in intervals:
            schedule.set_interval(step, intervals[step])
        if schedule.next_step(step) == step and schedule.arrive(step, step * copies, now):
            schedule.saved(step, now, now := now + stall)
            schedule.end_save(SaveResult(Save(0, step, "periodic", frequent=True)))
            saves.append(step)
        protected[step] = schedule.status(step).protected_step
    return saves, protected, schedule.status(steps).cost_seconds


@pytest.mark.parametrize(
    ("intervals", "saves"),
    [
        ({3: 4}, [3, 7, 11]),
        ({3: 4, 5: 4}, [3, 7, 11]),
        ({3: 4, 8: 5}, [3, 7, 12]),
        ({3: 100, 10: 1}, [3, 10, 11, 12]),
        ({3: 4, 7: None}, [3]),
        ({3: 4, 7: None, 9: 2}, [3, 9, 11]),
    ],
)
def test_saves_follow_the_decided_intervals(intervals, saves):
    assert run(intervals, 12)[0] == saves


def test_a_save_counts_as_protected_one_step_after_its_midpoint():
    assert [*run({1: 4}, 8)[1].values()] == [0, 0, 0, 1, 1, 1, 1, 5]
    assert [*run({1: 1}, 5)[1].values()] == [0, 0, 1, 2, 3]
    assert set(run({1: 1}, 5, copies=False)[1].values()) == {0}


def test_a_host_that_runs_ahead_of_its_device_trusts_only_steps_that_it_has_saved():
    assert [*run({1: 4}, 9, runs_ahead=True)[1].values()] == [0, 0, 0, 0, 1, 1, 1, 1, 5]


def test_the_cost_includes_what_the_copy_takes_from_later_steps():
    assert run({1: 6}, 30, stall=0.25, slowdown=0.5)[2] == pytest.approx(0.75)
    assert run({1: 1}, 30, stall=0.25)[2] == pytest.approx(0.25)
    assert run({1: 6}, 12, stall=0.25)[2] is None
