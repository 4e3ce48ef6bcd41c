"""Tests the early replacement of members that have probably died with their node."""

import pytest

from tests.operator.plan.world import World


def unanswered(workers=2, answering=1):
    """Worker 0's rank has lost a peer, and the last workers say nothing."""
    world = World(workers=workers, maxFailures=0).start()
    world.exit(0, 1)
    world.settle()
    for worker in range(answering):
        world.report(worker, {"running": False}, ending=True)
    return world


def test_a_silent_worker_gets_a_replacement_before_its_node_is_known_to_be_dead():
    world = unanswered()
    silent = world.pod(1)
    assert world.settle(1).requeue_after_seconds == 1
    assert not world.replacements

    world.settle(1)
    (replacement,) = world.replacements
    assert (replacement.worker, world.created[-1].avoid_nodes) == (1, {silent.node})
    world.lapse(1)
    world.settle(5)
    world.settle()
    assert world.end.cause == "WorkerLost"
    assert not world.pods[silent.uid].deleting

    world.bring_up(world.pod(0))
    world.bring_up(world.pods[replacement.uid])
    world.settle()
    assert (world.pod(1).uid, len(world.created)) == (replacement.uid, 3)
    assert world.pods[silent.uid].deleting


def test_a_silent_worker_keeps_its_place_if_it_answers_first():
    world = unanswered()
    silent = world.pod(1)
    world.lapse(1)
    world.settle(2)
    world.settle()
    (replacement,) = world.replacements

    world.bring_up(world.pod(0))
    world.bring_up(silent)
    world.settle()
    assert (world.status.attempts, world.pod(1).uid) == (2, silent.uid)
    assert world.pods[replacement.uid].deleting


@pytest.mark.parametrize(("workers", "answering"), [(1, 0), (3, 1), (12, 7)])
def test_when_many_are_silent_no_pod_is_added(workers, answering):
    world = unanswered(workers, answering)
    world.settle(3)
    assert world.attempt.stage == "ending"
    assert not world.replacements
