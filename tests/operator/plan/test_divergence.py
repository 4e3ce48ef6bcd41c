"""Tests that a job whose loss or checkpoints are NaN says so, and does not succeed."""

from dataclasses import replace

import pytest

from laststep_common.protocol.messages import Committed
from laststep_store.schema import keys
from tests.operator.plan.world import World

WAY_BACK = "is of step 10: to go back to it, run `laststep rollback gpt 10 -n team`"


def report(world, step, loss, name="loss"):
    """Only the last worker sees a loss that is not finite."""
    finite = isinstance(loss, float)
    world.report(0, step=step, metrics={name: loss if finite else 1.0})
    metrics, others = ({name: loss}, {}) if finite else ({}, {name: loss})
    world.report(1, step=step, metrics=metrics, not_finite_metrics=others)
    world.settle(1)


def saved_at_step_10():
    world = World().start()
    world.save(10)
    report(world, 10, 2.5)
    return world


def test_a_loss_that_stays_nan_is_shown_at_once_and_warned_of_after_ten_steps():
    world = saved_at_step_10()
    report(world, 11, "nan")
    assert (world.status.metrics, world.status.not_finite_metrics) == ({}, {"loss": "nan"})
    report(world, 20, "inf")
    assert world.condition("Finite") is None
    report(world, 21, "nan")
    finite = world.condition("Finite")
    assert (finite.status, finite.reason) == ("False", "LossNotFinite")
    assert "since step 11" in finite.message
    assert finite.message.endswith(WAY_BACK)
    world.save(30, not_finite="rank 0: model.weight")
    world.settle(1)
    assert world.condition("Finite").reason == "CheckpointNotFinite"
    assert [event.reason for event in world.events.values()].count("NotFinite") == 1


@pytest.mark.parametrize("period", [1, 100])
def test_one_overflow_is_no_divergence_however_seldom_the_loss_is_reported(period):
    world = saved_at_step_10()
    report(world, 10 + period, "inf")
    report(world, 9 + 2 * period, "inf")
    report(world, 10 + 2 * period, 2.4)
    assert (world.status.metrics, world.status.not_finite_metrics) == ({"loss": 2.4}, {})
    world.complete(500)
    assert (world.status.phase, world.condition("Finite")) == ("Succeeded", None)


def test_another_metric_may_be_nan():
    world = saved_at_step_10()
    for step in 11, 100:
        report(world, step, "nan", name="precision")
    assert world.condition("Finite") is None


def test_the_condition_turns_true_with_a_finite_checkpoint():
    world = saved_at_step_10()
    world.save(20, not_finite="rank 0: the reported loss")
    world.settle()
    assert world.status.last_checkpoint.not_finite == "rank 0: the reported loss"
    world.save(30)
    world.settle()
    assert world.condition("Finite").status == "True"


@pytest.mark.parametrize("resumed", [False, True])
def test_a_job_whose_final_checkpoint_is_not_finite_fails(resumed):
    world = saved_at_step_10()
    world.save(100, "final", not_finite="rank 0: model.weight", end="total")
    if resumed:
        world.fail()
        world.start(100)
        resume = Committed("", "save-2", 100, "final", 2, end="total")
        world.put(keys.CHECKPOINT_STATE, replace(world.records.checkpoint_state, resume=resume))
    for worker in 0, 1:
        world.exit(worker, 0)
    world.settle()
    assert (world.status.phase, world.end.steps_lost) == ("Failed", 0)
    assert "step 100 holds NaN or infinity (rank 0: model.weight)" in world.status.message
    assert world.status.message.endswith(WAY_BACK)
