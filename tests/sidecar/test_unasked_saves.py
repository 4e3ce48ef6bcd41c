"""Timed saves go on when no round can be held, at steps that an earlier round has decided."""

import dataclasses

import pytest

from laststep_common.protocol.messages import Save
from laststep_sidecar.coordinator import schedule
from laststep_sidecar.coordinator.rounds import RESCHEDULE_SECONDS
from laststep_store.schema.records import CheckpointState, Outcome, Policy, Report
from tests.sidecar.rig import until

INTERVAL = 600
STEP_SECONDS = 100


def decide_schedule(rig):
    """Train two slow steps, and return the decision that follows from their speed."""
    rig.start(every_seconds=INTERVAL)
    for step in (1, 2):
        until(lambda step=step: all(rig.report(worker).step == step - 1 for worker in (0, 1)))
        rig.skip(STEP_SECONDS if step == 1 else 0)
        rig.all(f"train({step})")
    decision = rig.decision()
    until(lambda: not any(rig.report(worker).vote for worker in (0, 1)))
    assert all(rank.aside("job._rank.orders.closed_rounds") for rank in rig.ranks)
    return decision


def test_ranks_save_at_the_same_steps_while_their_sidecars_are_down(rig):
    decision = decide_schedule(rig)
    assert not decision.saves and STEP_SECONDS > RESCHEDULE_SECONDS
    every = decision.max_unsaved_steps
    assert INTERVAL < every * STEP_SECONDS < 6 * INTERVAL
    for pod in rig.pods:
        pod.kill_sidecar()
    rig.all(f"train({2 * every + 1})")
    assert [rank.saves for rank in rig.ranks] == [
        [(every, "periodic"), (2 * every, "periodic")]
    ] * 2
    for pod in rig.pods:
        pod.start_sidecar()
    rig.settled(2)
    assert rig.commits[-1] == (2 * every, "periodic")


def test_a_save_for_another_reason_puts_the_unasked_one_off(rig):
    decide_schedule(rig)
    rig.request("manual")
    decision = rig.decision(2)
    unasked = decision.step + decision.max_unsaved_steps
    rig.all(f"train({unasked})")
    assert rig.ranks[0].saves == [(decision.step, "manual"), (unasked, "periodic")]


def test_a_save_that_may_be_discarded_does_not_put_it_off(rig):
    every = decide_schedule(rig).max_unsaved_steps
    for pod in rig.pods:
        pod.kill_sidecar()
    rig.all("train(5), job.save()")
    rig.all(f"train({every})")
    assert rig.ranks[0].saves == [(5, "manual"), (every, "periodic")]


def test_no_rank_saves_unasked_beside_one_that_is_too_old_to():
    policy, report = Policy(every_seconds=INTERVAL), Report(saves_unasked=True)
    assert schedule.max_unsaved_steps(policy, None, [report, report], 1.0) > INTERVAL
    assert schedule.max_unsaved_steps(policy, None, [report, Report()], 1.0) is None


def test_a_slow_save_and_the_interval_after_it_end_before_an_unasked_save():
    checkpoint_state = CheckpointState(
        "token", outcomes=(Outcome(Save(0, 9, "periodic"), 0.0, seconds=900.0),)
    )
    policy, reports = Policy(every_seconds=INTERVAL), [Report(saves_unasked=True)]
    assert schedule.max_unsaved_steps(policy, checkpoint_state, reports, 1.0) > 900 + INTERVAL


def test_one_long_evaluation_does_not_change_the_typical_step():
    typical, report = schedule.TypicalStep(), Report()
    for step, seconds in enumerate([0.1] * 50 + [12.0, 9.0, 7.0]):
        typical.observe([dataclasses.replace(report, step=step, step_seconds=seconds)])
    assert typical.seconds == pytest.approx(0.1)
