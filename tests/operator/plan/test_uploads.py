"""Tests that no pod is deleted while it uploads a save that is not durable yet."""

import pytest

from laststep_common.protocol.messages import Save
from laststep_operator.api.commands import FORCE
from laststep_operator.plan.actions import DeletePod
from laststep_operator.plan.cleanup import POD_EXIT_SECONDS
from laststep_operator.plan.objects import Notice
from laststep_operator.plan.pods.uploads import GIVE_UP_SECONDS
from laststep_store.schema.records import Copy
from tests.operator.plan.test_gangs import KUEUE, GangWorld
from tests.operator.plan.world import World, spec

SHARD = Copy("new", 0, 0, Save(0, 10, "periodic"))


def uploading(world):
    """Ends the attempt by a failure, after which worker 0 uploads. Returns that worker's pod."""
    world.start()
    world.report(0, uploading=True)
    world.fail()
    return world.pod(0)


def suspending():
    world = World()
    uploading(world)
    world.spec = spec(suspend=True)
    world.settle()
    return world


def deleted(world):
    return [pod.worker for pod in world.pods.values() if pod.deleting]


@pytest.mark.parametrize(
    ("kind", "before", "change"),
    [
        (World, {}, {"suspend": True}),
        (World, {}, {"python": "/venv/python"}),
        (World, {}, {"activeDeadlineSeconds": 1}),
        (World, {"maxFailures": 0}, {}),
        (World, {"maxFailures": 0, "ttlSecondsAfterFinished": 0}, {}),
        (GangWorld, {"gang": KUEUE}, {"suspend": True}),
        (GangWorld, {"gang": KUEUE}, {"python": "/venv/python"}),
    ],
    ids=["suspend", "edit", "deadline", "failed", "ttl", "Kueue suspend", "Kueue regroup"],
)
def test_an_uploading_pod_is_deleted_only_after_its_upload(kind, before, change):
    world = kind(**before).start()
    world.spec = spec(**before | change)
    world.settle(2)
    pod = world.pod(0)
    world.report(0, uploading=True)
    world.fail()
    assert world.settle(2 * GIVE_UP_SECONDS).requeue_after_seconds
    assert not (world.pods[pod.uid].deleting or world.deleted or world.attempt.exit_code)
    assert world.status.phase != "Suspended"
    assert world.condition("WaitingForUpload").reason == "Uploading"
    world.report(0, uploading=False)
    world.settle()
    world.settle(POD_EXIT_SECONDS)
    assert world.pods[pod.uid].deleting
    assert world.condition("WaitingForUpload").reason == "Done"
    assert (world.status.phase == "Suspended") == ("suspend" in change)


def test_a_placement_timeout_spares_an_uploading_pod():
    world = World(placementTimeout="1m").start()
    world.report(0, uploading=True)
    world.terminate(1, disrupted=True)
    world.answer()
    world.settle(40)
    world.settle(100)
    assert world.condition("CapacityReleased").status == "True"
    assert not world.pod(0).deleting


def test_a_pod_that_a_smaller_attempt_leaves_out_stays_until_it_has_uploaded():
    world = World().start()
    world.report(1, uploading=True)
    pod = world.pod(1)
    world.fail()
    world.spec = spec(workers=1)
    world.settle()
    world.bring_up(world.pod(0))
    world.settle()
    assert (len(world.train().attempt.members), deleted(world)) == (1, [])
    world.bring_up(pod)
    world.settle()
    assert deleted(world) == [1]


def test_a_failed_jobs_pods_get_their_time_to_exit_after_the_upload():
    world = World(maxFailures=0)
    uploading(world)
    world.settle(600)
    assert "maxFailures" in world.status.message
    world.report(0, uploading=False)
    world.settle(600)
    world.settle(POD_EXIT_SECONDS - 1)
    assert (world.attempt.exit_code, deleted(world)) == (1, [])


@pytest.mark.parametrize(("copies", "gone"), [((), [1]), ((SHARD,), [])], ids=["none", "a copy"])
def test_a_pod_that_could_take_over_the_upload_stays_too(copies, gone):
    world = World()
    uploading(world)
    world.report(1, copies=copies)
    world.spec = spec(suspend=True)
    world.settle()
    assert deleted(world) == gone


def test_a_pod_with_a_new_save_is_kept_until_it_has_seen_the_attempts_end():
    world = World().start()
    world.report(0, copies=(SHARD,))
    world.spec = spec(suspend=True)
    world.interrupt(10, "suspend", error="no answer")
    world.settle()
    assert (world.attempt.stage, deleted(world)) == ("ended", [1])
    world.report(0, ending=True)
    world.settle()
    assert (world.status.phase, deleted(world)) == ("Suspended", [0, 1])


def test_a_pod_with_a_notice_is_deleted_with_its_whole_grace_period():
    world = World()
    pod = uploading(world)
    world.change_node(0, notices=(Notice("taint"),))
    assert DeletePod(pod.name, pod.uid, None) in world.plan().actions


def test_a_pod_whose_sidecar_is_dead_is_not_waited_for():
    world = suspending()
    world.lapse(0)
    world.settle()
    assert (world.status.phase, deleted(world)) == ("Suspended", [0, 1])


def test_only_an_unbroken_storage_error_ends_the_wait():
    world = suspending()
    for error in "no answer", None, "no answer":
        world.report(0, storage_error=error)
        world.settle()
        world.settle(GIVE_UP_SECONDS - 1)
        assert not world.pod(0).deleting
    assert "Uploading fails: no answer" in world.status.message
    assert "laststep suspend gpt -n team --force" in world.status.message
    world.settle(1)
    assert (world.status.phase, deleted(world)) == ("Suspended", [0, 1])
    assert "UploadGivenUp" in {event.reason for event in world.events.values()}


def test_force_gives_up_this_upload_and_no_later_one():
    world = suspending()
    world.commands = {FORCE: "now"}
    world.settle()
    assert (world.status.phase, deleted(world)) == ("Suspended", [0, 1])
    world.spec = spec()
    world.settle(10)
    uploading(world)
    world.spec = spec(suspend=True)
    world.settle()
    assert deleted(world) == [1]
