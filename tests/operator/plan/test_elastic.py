"""Tests how an elastic job shrinks, grows and is scaled."""

import pytest

from laststep_operator.plan.objects import Notice, Termination
from laststep_operator.plan.pods import elastic
from laststep_store.schema import keys
from laststep_store.schema.records import Report
from tests.operator.plan.world import KEY, World, spec


def workers(world):
    return [world.pods[uid].worker for uid in world.attempt.members]


def lose(world, position, without):
    world.terminate(position, disrupted=True)
    world.answer()
    world.settle()
    world.get_ready(without)
    world.settle()


def shrunk(**more):
    """From four workers, without the first."""
    world = World(workers=4, minWorkers=2, **more).start()
    lose(world, 0, without=[0])
    assert world.status.phase == "Restarting"
    world.settle(30)
    return world.train()


@pytest.mark.parametrize(
    ("given", "by_available"),
    [
        ({}, [None, None, None, 4, 4]),
        ({"minWorkers": 2}, [None, 2, 3, 4, 4]),
        ({"minWorkers": 1, "allowedWorkers": [2, 4, 8]}, [None, 2, 2, 4, 4]),
    ],
)
def test_the_largest_allowed_size_is_chosen(given, by_available):
    job = spec(workers=4, **given)
    assert [elastic.largest(job, available) for available in range(1, 6)] == by_available


def test_a_job_goes_on_smaller_in_the_pods_that_it_has():
    world = shrunk()
    assert (workers(world), world.attempt.workers) == ([1, 2, 3], (1, 2, 3))
    assert world.attempt.master_address == world.pod(0).ip
    assert (world.status.workers, world.status.message) == (3, "training on 3 of 4 workers")
    assert ([pod.worker for pod in world.replacements], len(world.created)) == ([0], 5)


def test_a_replacement_that_comes_in_time_keeps_the_size():
    world = World(workers=4, minWorkers=2).start()
    lose(world, 0, without=[0])
    world.settle(29)
    assert workers(world.start()) == [0, 1, 2, 3]


def test_a_job_waits_below_its_least_size():
    world = World(workers=2, minWorkers=2).start()
    lose(world, 0, without=[0])
    world.settle(120)
    assert world.counts == (1, 1, 0)


def test_a_job_takes_only_an_allowed_size():
    assert workers(shrunk(allowedWorkers=[2, 4])) == [1, 2]


def test_a_job_grows_back_once_the_pod_has_stayed():
    world = shrunk()
    world.bring_up(world.replacements[0])
    world.settle()
    world.settle(29)
    assert world.records.requests == {}
    world.settle(1)
    assert world.records.requests["spec"].reason == "resize"
    world.interrupt(50, "resize")
    assert (world.end.cause, world.end.steps_lost) == ("Resized", 0)
    assert (workers(world.start()), world.counts) == ([0, 1, 2, 3], (3, 1, 0))
    assert len(world.created) == 5


def test_capacity_that_comes_and_goes_changes_nothing():
    world = shrunk()
    for _ in range(5):
        (replacement,) = world.replacements
        world.bring_up(replacement)
        world.settle()
        world.settle(20)
        node = world.nodes[world.pods[replacement.uid].node]
        world.nodes[node.name] = type(node)(node.name, notices=(Notice("taint"),))
        world.settle()
        world.settle(20)
        assert world.records.requests == {}
    assert world.counts == (2, 1, 0)


def test_a_small_job_restarts_without_waiting_again_and_names_the_right_worker():
    world = shrunk()
    world.fail(2)
    assert (world.end.worker, world.end.rank) == (3, 2)
    assert "worker 3" in world.end.message
    assert workers(world.start(without=[0])) == [1, 2, 3]


def test_the_time_of_a_handover_counts_as_waiting():
    world = World(workers=3, minWorkers=2).start()
    world.notify(1, Notice("taint", lead_seconds=120))
    world.settle(60)
    world.interrupt(40)
    assert workers(world.start(without=[1])) == [0, 2]


def test_a_slow_survivor_is_waited_for_however_short_the_delay():
    world = World(workers=3, minWorkers=1, resizeDelay="0s").start()
    world.terminate(2, disrupted=True)
    world.answer()
    world.lapse(1)
    world.settle()
    assert world.status.attempts == 1
    assert workers(world.start(without=[2])) == [0, 1]


def test_scaling_up_trains_on_until_the_new_pods_are_ready():
    world = World(workers=2).start()
    old = world.attempt.members
    world.spec = spec(workers=4)
    world.settle(60)
    assert (world.records.requests, [pod.worker for pod in world.replacements]) == ({}, [2, 3])
    for replacement in world.replacements:
        world.bring_up(replacement)
    world.interrupt(20, "resize")
    assert world.start().attempt.members[:2] == old
    assert (world.status.workers, world.counts) == (4, (2, 0, 0))


def test_scaling_down_saves_and_keeps_the_first_pods():
    world = World(workers=3).start()
    old = world.attempt.members
    world.spec = spec(workers=2)
    world.interrupt(20, "resize")
    assert (world.end.cause, world.start().attempt.members) == ("Resized", old[:2])
    assert set(world.pods) == set(old[:2])


def test_scaling_a_small_job_down_to_its_size_disturbs_nothing():
    world = shrunk()
    world.spec = spec(workers=3, minWorkers=2)
    world.settle()
    assert (world.records.requests, world.replacements, world.status.message) == (
        {},
        [],
        "training",
    )

    world.notify(2, Notice("taint", lead_seconds=120))
    (replacement,) = world.replacements
    world.bring_up(replacement)
    world.interrupt(40)
    assert (world.start().pod(2).uid, workers(world)) == (replacement.uid, [1, 2, 3])


def test_scaling_a_small_job_further_down_keeps_pods_that_run():
    world = shrunk()
    old = world.attempt.members
    world.spec = spec(workers=2, minWorkers=2)
    world.interrupt(20, "resize")
    assert (world.start(without=[0]).attempt.members, world.replacements) == (old[:2], [])

    world.spec = spec(workers=4, minWorkers=2)
    world.settle()
    assert [pod.worker for pod in world.replacements] == [0, 3]


def test_a_replacement_is_no_reason_to_grow():
    world = shrunk()
    for position in 0, 1:
        world.notify(position, Notice("taint", lead_seconds=600))
    world.bring_up(world.replacements[1])
    world.settle()
    world.settle(60)
    assert not any(each.interrupts for each in world.records.requests.values())


def test_a_pod_that_was_left_out_because_its_ranks_do_not_die_is_replaced():
    world = World(workers=3, minWorkers=1).start()
    stuck = world.pod(2)
    world.exit(0, 1)
    world.settle()
    world.settle(70)
    for position in 0, 1:
        world.bring_up(world.pod(position))
    world.settle()
    world.settle(30)
    assert workers(world.train()) == [0, 1]
    assert not world.pods[stuck.uid].deleting
    world.settle(100)
    assert world.pods[stuck.uid].deleting
    assert [pod.worker for pod in world.replacements] == [2]


def test_time_spent_suspended_is_not_waiting():
    world = World(workers=4, minWorkers=2)
    world.settle()
    world.spec = spec(workers=4, minWorkers=2, suspend=True)
    world.settle()
    world.get_ready()
    world.spec = spec(workers=4, minWorkers=2)
    world.settle(3600)
    world.get_ready(without=[3])
    world.settle(5)
    assert world.status.attempts == 0
    assert workers(world.start()) == [0, 1, 2, 3]


def test_a_resize_that_is_withdrawn_too_late_is_still_called_one():
    world = shrunk()
    world.interrupt(20, "resize")
    assert world.end.cause == "Resized"


def test_a_storage_error_names_the_worker_and_not_its_node_rank():
    world = shrunk()
    world.report(2, storage_error="stale file handle")
    world.settle()
    assert world.condition("Saving").message == "worker 3: stale file handle"


def test_replacements_that_crash_do_not_fail_a_job_that_can_go_on_smaller():
    world = World(workers=4, minWorkers=2, maxFailures=0).start()
    lose(world, 0, without=[0])
    for _ in range(5):
        world.now += 1
        world.change(world.replacements[0], termination=Termination(False, 128), finished=True)
        world.settle(5)
        world.get_ready(without=[0])
    world.settle(1)
    assert (workers(world), world.counts) == ([1, 2, 3], (2, 1, 0))


def test_a_pod_that_takes_anothers_place_must_stay_as_long():
    world = World(workers=4, minWorkers=2)
    world.settle()
    world.get_ready(without=[2, 3])
    world.settle()
    world.settle(30)
    first, second = world.train().replacements
    world.bring_up(first)
    world.settle()
    world.settle(28)
    world.bring_up(second)
    del world.pods[first.uid]
    world.settle(29)
    assert world.records.requests == {}
    world.settle(1)
    assert world.records.requests["spec"].reason == "resize"


def test_a_crash_counts_while_the_other_pods_have_only_their_sidecars():
    world = World(workers=2, minWorkers=1, maxFailures=0)
    world.settle()
    other = list(world.pods)[1]
    world.store[KEY.prefix + keys.ALIVE + other] = b"1"
    world.put(keys.REPORTS + other, Report())
    assert world.crash_at_start().status.phase == "Failed"
