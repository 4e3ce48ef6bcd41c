"""Tests the commands that users give in a job's annotations."""

import pytest

from laststep_store.schema import keys
from laststep_store.schema.records import Request
from tests.operator.plan.world import World


def test_a_save_is_asked_for_once_for_each_value():
    world = World().start()
    world.commands = {"save": "1"}
    world.settle()
    asked = world.records.requests["save"]
    assert (asked.reason, asked.interrupts, world.status.commands_done) == ("manual", False, {})
    world.agree_to_save(11)
    world.save(11, "manual", error="the disk is full")
    world.settle()
    assert (world.records.requests["save"], world.status.commands_done) == (asked, {})
    assert world.status.message.endswith("asked for. Saving fails: the disk is full")
    world.agree_to_save(12)
    world.save(12, "manual")
    world.settle()
    assert (world.records.requests, world.status.commands_done) == ({}, {"save": "1"})
    world.commands = {"save": "2"}
    world.settle()
    assert world.records.requests["save"].id != asked.id


def test_a_stop_outlives_an_attempt_that_fails_before_it_is_saved():
    world = World().start()
    world.commands = {"stop": "enough"}
    world.fail()
    asked = world.start().records.requests["stop"]
    assert (asked.stop, asked.token, asked.interrupts) == ("enough", world.attempt.token, False)
    world.complete()
    assert world.status.commands_done == {"stop": "enough"}


def test_a_restart_saves_and_keeps_the_pods():
    world = World().start()
    world.commands = {"restart": "1"}
    world.interrupt(12, "manual")
    assert (world.end.cause, world.end.steps_lost) == ("Restarted", 0)
    assert (world.start().records.requests, world.counts) == ({}, (2, 0, 0))
    assert len(world.created) == 2


def test_a_restart_ends_ranks_that_hang():
    world = World(maxFailures=0).start()
    world.commands = {"restart": "1"}
    for worker in 0, 1:
        world.report(worker, stalled=True)
    world.settle()
    world.settle(61)
    world.answer()
    assert (world.end.cause, world.counts) == ("Restarted", (1, 0, 0))


def test_a_retry_waits_for_the_old_pods_and_renews_the_budget():
    world = World(maxFailures=0).start()
    world.fail()
    world.commands = {"retry": "1"}
    world.settle()
    assert world.status.phase == "Failed"
    for worker in 0, 1:
        world.terminate(worker, disrupted=False, exit_code=1)
    world.start()
    assert (world.counts, world.status.recent_failures) == ((2, 0, 1), 0)
    assert (world.attempt.exit_code, world.status.completion_time) == (None, None)
    world.fail()
    for worker in 0, 1:
        world.terminate(worker, disrupted=False, exit_code=1)
    assert world.settle().status.phase == "Failed"


def test_commands_that_a_copied_job_brings_along_do_nothing():
    world = World()
    world.commands = {"stop": "enough", "restart": "1", "save": "1", "retry": "1"}
    assert world.start().records.requests == {}


@pytest.mark.parametrize("commands", [{"restart": "1"}, {}], ids=["standing", "withdrawn"])
def test_a_restart_that_an_earlier_release_requested_is_recorded_as_a_restart(commands):
    world = World().start()
    token, causes = world.attempt.token, ("a restart was asked for",)
    world.put(keys.REQUESTS + "spec", Request("old", "manual", token, True, causes, world.now))
    world.decide(11, "manual")
    world.commands = commands
    world.settle()
    assert world.records.requests["spec"].id == "old"
    world.interrupt(11, "manual")
    assert world.end.cause == "Restarted"
