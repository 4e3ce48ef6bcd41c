"""Tests when a job that lacks nodes releases its idle pods, and when it falls back."""

import pytest

from laststep_operator.plan.objects import Node, Notice
from tests.operator.plan.world import World, spec

NO_NODE = "Unschedulable: 0/3 nodes are available: 3 Insufficient nvidia.com/gpu"
FALLBACK = {"after": "5m", "nodeSelector": {"capacity": "on-demand"}}


def live(world):
    return {pod.worker: pod for pod in world.pods.values() if not pod.deleting}


def starve(world, *workers):
    """The scheduler finds a node for every pod but theirs."""
    world.settle()
    world.get_ready(without=workers)
    for pod in list(world.pods.values()):
        if pod.node is None:
            world.change(pod, blocker=NO_NODE)
    world.settle()
    return world


def reasons(world):
    return [event.reason for event in world.events.values()]


@pytest.mark.parametrize("gang", [None, {"kind": "Volcano"}, {"kind": "Coscheduling"}])
def test_a_half_placed_job_releases_its_pods_says_why_and_tries_again(gang):
    world = starve(World(gang=gang), 1)
    world.settle(899)
    assert len(live(world)) == 2
    world.settle(1)
    assert live(world) == {}
    assert world.status.message.startswith("Let go of 1 pod that stood idle for 15m")
    assert world.status.message.endswith(NO_NODE)
    assert world.condition("CapacityReleased").status == "True"
    assert reasons(world).count("Released") == 1

    pause = world.status.placement.retry_time.timestamp() - world.now
    world.settle(pause - 1)
    assert live(world) == {}
    world.settle(1)
    world.start()
    assert (world.counts, world.status.placement) == ((1, 0, 0), None)
    assert world.condition("CapacityReleased").status == "False"


def test_pauses_differ_and_grow_up_to_the_timeout():
    world, pauses = World(), []
    for _ in range(8):
        starve(world, 1).settle(900)
        pauses.append(world.status.placement.retry_time.timestamp() - world.now)
        world.settle(pauses[-1])
    usual = [60, 120, 240, 480, 900, 900, 900, 900]
    assert all(u / 2 <= pause <= 1.5 * u + 1 for u, pause in zip(usual, pauses, strict=True))
    assert len(set(pauses[4:])) > 1


def test_a_change_of_the_spec_ends_the_pause():
    world = starve(World(), 1)
    world.settle(900)
    world.spec = spec(workers=1)
    world.status = world.status.model_copy(update={"observed_generation": 0})
    world.settle()
    assert list(live(world)) == [0]


def test_survivors_are_released_too_and_the_job_resumes():
    world = World().start()
    world.notify(1, Notice("spot", urgent=True))
    world.interrupt(11)
    starve(world, 1).settle(900)
    assert live(world) == {}
    world.settle(90)
    assert world.start().attempt.must_resume
    assert world.counts == (2, 1, 0)


def test_a_job_that_holds_nothing_keeps_its_place_with_the_scheduler():
    world = starve(World(), 0, 1)
    world.settle(86_400)
    assert len(live(world)) == len(world.created) == 2


@pytest.mark.parametrize(("blocker", "kept"), [(None, 2), ("trainer: ImagePullBackOff", 0)])
def test_a_slow_pod_is_waited_for_and_a_blocked_one_is_not(blocker, kept):
    world = starve(World(), 1)
    world.change(live(world)[1], node="node-0", ip="10.0.0.9", blocker=blocker)
    world.settle(60)
    world.settle(900)
    assert len(live(world)) == kept


@pytest.mark.parametrize(("alone", "kept"), [(True, 0), (False, 2)])
def test_a_pod_that_never_starts_does_not_keep_a_ready_one_for_ever(alone, kept):
    world = World()
    world.settle()
    world.now += 86_400  # in a queue, which does not count
    for pod in live(world).values():
        world.nodes[pod.name] = Node(pod.name)
        world.change(pod, node=pod.name, ip="10.0.0.9", placed=world.now)
    world.settle(7200)  # nor does a long start that they share
    if alone:
        world.bring_up(live(world)[0])
    for seconds in 0, 3600, 1, 899:
        world.settle(seconds)
        assert len(live(world)) == 2
    world.settle(1)
    assert len(live(world)) == kept


def test_pods_too_few_for_the_next_size_are_released_and_training_goes_on():
    world = starve(World(workers=4, minWorkers=2, allowedWorkers=[2, 4]), 2, 3)
    world.settle(30)
    members = world.train().attempt.members
    world.bring_up(live(world)[2])
    world.settle()
    world.settle(900)
    assert tuple(pod.uid for pod in live(world).values()) == members
    assert (world.status.phase, world.condition("CapacityReleased").reason) == (
        "Running",
        "IdleSpares",
    )


def test_only_a_pod_that_found_no_node_falls_back_and_only_after_the_wait():
    world = starve(World(fallback=FALLBACK), 1)
    placed = live(world)[0]
    world.settle(299)
    assert len(world.created) == 2
    world.settle(1)
    assert [(each.worker, each.fallback) for each in world.created[2:]] == [(1, True)]
    assert reasons(world).count("FallingBack") == 1
    assert world.start().pod(0).uid == placed.uid

    world.notify(1, Notice("spot"))
    assert (len(world.created), world.created[-1].fallback) == (4, False)


def test_the_wait_for_a_fallback_outlasts_a_release():
    world = starve(World(fallback={**FALLBACK, "after": "20m"}), 1)
    world.settle(900)
    world.settle(90)
    starve(world, 1).settle(210)
    assert world.created[-1].fallback


def test_a_handover_falls_back_while_the_job_trains_on():
    world = World(fallback={**FALLBACK, "after": "20s"}).start()
    world.notify(1, Notice("spot", lead_seconds=120))
    world.change(*world.replacements, blocker=NO_NODE)
    world.settle()
    world.settle(20)
    assert [bool(pod.fallback) for pod in world.replacements] == [True]
    assert not world.records.requests["notice"].interrupts


def test_a_waiting_pod_follows_a_change_of_the_fallback_and_a_placed_one_stays():
    world = starve(World(workers=3, fallback=FALLBACK), 1, 2)
    world.settle(300)
    before = live(starve(world, 2))
    world.spec = spec(workers=3, fallback={"nodeSelector": {}})
    world.settle()
    assert live(world)[1].uid == before[1].uid
    assert live(world)[2].fallback == world.spec.fallback.digest != before[2].fallback
