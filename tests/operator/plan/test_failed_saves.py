"""What waits for a save goes on waiting when the save fails, unless a person forces it."""

import pytest

from laststep_operator.plan.objects import Notice
from tests.operator.plan.world import World, spec


def suspend(world):
    world.spec = spec(suspend=True)


def edit(world):
    world.spec = spec(**{"template.metadata": {"labels": {"team": "vision"}}})


def scale_down(world):
    world.spec = spec(workers=1)


def scale_up(world):
    world.spec = spec(workers=3)
    world.settle()
    world.bring_up(world.replacements[0])


def restart(world):
    world.commands["restart"] = "1"


def roll_back(world):
    world.spec = spec(**{"checkpoint.rollback": {"step": 5}})


def hand_over(world):
    world.notify(1, Notice("taint", lead_seconds=120))
    world.bring_up(world.replacements[0])


REQUESTS = pytest.mark.parametrize(
    ("ask", "reason", "cause"),
    [
        (suspend, "suspend", "Suspended"),
        (edit, "manual", "SpecChanged"),
        (scale_down, "resize", "Resized"),
        (scale_up, "resize", "Resized"),
        (restart, "manual", "Restarted"),
        (roll_back, "manual", "SpecChanged"),
        (hand_over, "preemption", "Preempted"),
    ],
)


def saved_at_step_5():
    world = World().start(step=4)
    world.save(5)
    world.settle()
    return world


@REQUESTS
def test_the_attempt_and_its_pods_last_until_a_save_is_committed(ask, reason, cause):
    world = saved_at_step_5()
    ask(world)
    for step in range(10, 400, 50):
        world.fail_to_save(step, reason)
        world.settle(30)
    assert (world.attempt.stage, world.status.history) == ("running", [])
    assert not any(pod.deleting for pod in world.pods.values())
    command = "suspend" if ask is suspend else "restart"
    assert world.status.message.endswith(
        "Saving fails: rank 1: Permission denied. "
        f"To give up the steps after 5, run `laststep {command} gpt -n team --force`"
    )
    assert [event.reason for event in world.events.values()].count("WaitingForSave") == 1
    world.interrupt(400, reason)
    assert (world.end.cause, world.end.step, world.end.steps_lost) == (cause, 400, 0)


@REQUESTS
def test_force_ends_the_attempt_once_and_counts_what_that_cost(ask, reason, cause):
    world = saved_at_step_5()
    ask(world)
    world.fail_to_save(20, reason)
    world.commands["force"] = "1"
    world.answer()
    assert (world.end.cause, world.end.steps_lost, world.status.failures) == (cause, 15, 0)
    assert world.end.message.endswith("given up by force (rank 1: Permission denied)")
    assert world.status.commands_done["force"] == "1"


def test_force_does_nothing_while_nothing_waits_and_is_not_kept_for_later():
    world = saved_at_step_5()
    world.commands["force"] = "1"
    world.settle()
    suspend(world)
    world.fail_to_save(20, "suspend")
    assert world.attempt.stage == "running"


def test_a_suspension_that_is_withdrawn_after_its_save_failed_leaves_the_job_training():
    world = saved_at_step_5()
    suspend(world)
    world.fail_to_save(20, "suspend")
    world.spec = spec()
    world.settle(3600)
    assert (world.records.requests, world.status.message) == ({}, "training")
    assert world.counts == (1, 0, 0)
    world.fail(code=3)
    assert world.end.cause == "RankFailed"


def test_a_worker_that_goes_before_any_save_succeeds_is_a_preemption_with_the_error():
    world = saved_at_step_5()
    hand_over(world)
    world.fail_to_save(20)
    world.terminate(1, disrupted=True)
    world.answer()
    assert (world.end.cause, world.end.steps_lost) == ("Preempted", 15)
    assert world.end.message.endswith("the save was missed: rank 1: Permission denied")


def test_a_final_save_that_keeps_failing_is_awaited_and_force_fails_the_job():
    world = saved_at_step_5()
    world.save(100, "final", "rank 0: Permission denied", end="total")
    world.settle(3600)
    assert world.status.message.startswith("waiting for the final save")
    assert "`laststep stop gpt -n team --force`" in world.status.message
    world.commands["force"] = "1"
    world.answer()
    assert (world.status.phase, world.end.steps_lost) == ("Failed", 95)


def test_a_restart_ends_ranks_that_hang_after_a_failed_save_but_none_that_are_writing():
    world = saved_at_step_5()
    restart(world)
    world.fail_to_save(20, "manual")
    for worker in 0, 1:
        world.report(worker, stalled=True, activities=("save",))
    world.settle(900)
    assert world.attempt.stage == "running"
    world.fail_to_save(21, "manual")
    for worker in 0, 1:
        world.report(worker, activities=("step",))
    world.settle(59)
    assert world.attempt.stage == "running"
    world.settle(2)
    assert world.attempt.stage == "ending"


@pytest.mark.parametrize("away", ["store", "sidecar"])
def test_a_restart_does_not_take_ranks_that_an_outage_held_up_for_hung(away):
    world = saved_at_step_5()
    restart(world)
    for worker in 0, 1:
        world.report(worker, stalled=True)
    world.settle()
    before = dict(world.store)
    if away == "store":
        world.connected = False
    else:
        world.lapse(1)
    world.settle(30)
    world.settle(900)
    world.connected, world.store = True, before
    world.settle()
    world.settle(30)
    assert world.attempt.stage == "running"
