"""Tests a job that is applied again after `kubectl delete --cascade=orphan`."""

from dataclasses import replace

import pytest

from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.actions import DeletePod
from laststep_store.schema import keys
from tests.operator.plan.world import World


def orphaned(world):
    for pod in list(world.pods.values()):
        world.change(pod, job_uid="")
    if world.attempt:
        world.put(keys.ATTEMPT, replace(world.attempt, job_uid="earlier"))
    world.status = TrainingJobStatus()
    return world


def test_orphans_get_their_whole_grace_period_and_keep_their_records_until_they_have_saved():
    world = orphaned(World().start())
    store = dict(world.store)
    assert world.plan().actions == [DeletePod(pod.name, uid) for uid, pod in world.pods.items()]
    world.settle(300)
    assert (world.store, len(world.pods)) == (store, 2)
    world.lapse(0)
    world.lapse(1)
    assert world.start().counts == (1, 0, 0)
    assert {pod.job_uid for pod in world.pods.values()} == {"job"}


def test_orphans_that_never_trained_give_up_their_nodes_too():
    world = World()
    world.settle()
    orphans = list(orphaned(world).pods)
    world.settle()
    assert [uid for uid, pod in world.pods.items() if pod.deleting] == orphans


def test_orphans_train_on_while_they_could_not_commit_a_save():
    world = orphaned(World().start())
    world.connected = False
    assert world.plan().actions == []


@pytest.mark.parametrize("unlike", [{"name": "debug"}, {"revision": ""}, {"finished": True}])
def test_other_pods_with_the_jobs_label_are_left_alone(unlike):
    world = orphaned(World().start())
    world.change(world.pod(1), **unlike)
    world.settle()
    assert [pod.deleting for pod in world.pods.values()] == [True, False]
