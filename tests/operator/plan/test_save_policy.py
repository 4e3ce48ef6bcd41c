"""Tests the interval of timed saves, and the conditions about saving."""

import math

import pytest

from laststep_common.protocol.messages import Measures
from laststep_operator.plan.attempt.save_policy import automatic_interval
from laststep_operator.plan.objects import Notice
from laststep_store.schema import keys
from laststep_store.schema.records import SaveMetrics
from tests.operator.plan.world import World

HOUR = 3600


def measured(world, save, stall):
    world.put(keys.SAVE_METRICS, SaveMetrics(last_save_seconds=save, last_stall_seconds=stall))
    world.settle()
    return world.attempt.policy.every_seconds


@pytest.mark.parametrize(("every", "seconds"), [("auto", 30), ("90s", 90), ("never", None)])
def test_the_first_interval_follows_the_spec(every, seconds):
    world = World(**{"checkpoint.every": every}).start()
    assert world.attempt.policy.every_seconds == seconds
    assert world.status.save_interval.startswith("30s: " if every == "auto" else every)


@pytest.mark.parametrize(("stall", "hours"), [(1, 1), (2, 6), (5, 24), (20, 48)])
def test_auto_follows_young_and_daly(stall, hours):
    save_metrics = SaveMetrics(last_save_seconds=stall, last_stall_seconds=stall)
    optimum = math.sqrt(2 * stall * hours * HOUR)
    assert optimum <= automatic_interval(save_metrics, hours * HOUR)[0] <= 1.5 * optimum


@pytest.mark.parametrize("save", [0.01, 3, 22, 179, 181, 4000])
def test_auto_keeps_saving_under_5_percent_while_losses_are_rare(save):
    for stall in (0, save):
        save_metrics = SaveMetrics(last_save_seconds=save, last_stall_seconds=stall)
        assert save / automatic_interval(save_metrics, 100 * HOUR)[0] <= 0.05


def test_a_22_second_save_never_backs_up_and_the_status_says_why():
    world = World().start()
    assert measured(world, save=22, stall=0.5) == 600
    assert "22 s" in world.status.save_interval
    assert "5%" in world.status.save_interval


def test_unannounced_losses_shorten_the_interval_and_calm_lengthens_it():
    world = World().start()
    at_first = measured(world, save=2, stall=2)
    for _ in range(4):
        world.settle(HOUR)
        world.terminate(1, disrupted=True)
        world.answer()
        world.start()
    after_losses = world.attempt.policy.every_seconds
    world.settle(500 * HOUR)
    assert after_losses < at_first < world.attempt.policy.every_seconds


def test_no_timed_save_queues_behind_a_slow_first_one():
    world = World().start()
    world.report(0, saves_begun=1)
    world.settle()
    assert world.attempt.policy.every_seconds == 600


def raise_in_a_rank(world):
    world.fail()


def miss_a_notice(world):
    world.notify(1, Notice("taint"))
    world.terminate(1, disrupted=True)
    world.answer()


@pytest.mark.parametrize("fault", [raise_in_a_rank, miss_a_notice])
@pytest.mark.parametrize(("save", "stall", "seconds"), [(0.05, 0.01, 10), (1, 1, 20), (22, 1, 30)])
def test_faults_100_seconds_apart_shorten_the_interval_at_once(fault, save, stall, seconds):
    world = World(placementTimeout="2h").start()
    assert measured(world, save, stall) >= 60
    world.report(0, measures=Measures(training_seconds=100))
    fault(world)
    world.settle(HOUR)  # A wait for nodes is no training without a fault.
    assert world.start().attempt.policy.every_seconds == seconds


def test_an_explicit_interval_stays_whatever_the_faults():
    world = World(**{"checkpoint.every": "10m"}).start()
    world.settle(100)
    world.fail()
    assert world.start().attempt.policy.every_seconds == 600


@pytest.mark.parametrize(("stall", "fits"), [(1, "True"), (10, "False")])
def test_a_notice_needs_room_for_one_save_and_the_stall_of_another(stall, fits):
    world = World().start()
    world.report(0, step_seconds=1)
    measured(world, save=20, stall=stall)
    assert world.condition("FitsNotice").status == fits


@pytest.mark.parametrize(
    ("step", "save", "notice", "fits"),
    [
        (1, None, 30, None),
        (1, 5, 30, "True"),
        (1, 22, 30, "False"),
        (1, 22, 120, "True"),
        (20, None, 30, "False"),
    ],
)
def test_fits_notice_warns_beforehand(step, save, notice, fits):
    world = World().start()
    for worker in (0, 1):
        world.report(worker, step_seconds=step)
        world.change_node(worker, usual_notice_seconds=notice + 100 * worker)
    measured(world, save, save)
    condition = world.condition("FitsNotice")
    assert (condition and condition.status) == fits


def test_a_failed_save_shows_a_condition_until_one_succeeds_and_training_goes_on():
    world = World().start()
    world.save(10, error="rank 1: OSError: No space left on device")
    world.settle()
    saving = world.condition("Saving")
    assert (saving.status, saving.message[:6], world.status.phase) == ("False", "rank 1", "Running")
    world.save(20)
    world.settle()
    assert world.condition("Saving").status == "True"


def test_saving_is_false_while_a_sidecar_cannot_reach_the_storage():
    world = World().start()
    world.report(1, storage_error="the bucket does not answer")
    world.settle()
    saving = world.condition("Saving")
    assert (saving.status, saving.message) == ("False", "worker 1: the bucket does not answer")
    world.report(1, storage_error=None)
    world.settle()
    assert world.condition("Saving").status == "True"
