"""Tests suspension, spec changes, the deadline, the TTL, and an operator with a stale cache."""

import pytest

from laststep_store.schema import keys
from tests.operator.plan.world import World, spec


def test_ranks_start_only_when_every_worker_is_present():
    world = World(workers=3)
    world.settle()
    late = world.pods.popitem()[1]
    world.get_ready()
    world.change(late, blocker="Insufficient nvidia.com/gpu")
    world.settle(600)
    assert (world.attempt, world.status.phase, len(world.created)) == (None, "Pending", 3)
    assert "Insufficient nvidia.com/gpu" in world.condition("WorkersReady").message
    assert world.start().attempt.master_address == world.pod(0).ip


def test_a_refused_pod_shows_in_the_api_servers_words():
    world = World().start()
    world.refusal = "exceeded quota: gpus"
    world.terminate(1, disrupted=True)
    world.answer()
    assert (world.status.phase, world.condition("WorkersReady").message) == (
        "Pending",
        world.refusal,
    )


def test_suspend_saves_first_then_frees_the_pods_and_resumes():
    world = World(maxFailures=0).start()
    world.spec = spec(suspend=True)
    world.settle()
    assert world.records.requests["spec"].reason == "suspend"
    assert not any(pod.deleting for pod in world.pods.values())
    world.interrupt(12, "suspend")
    assert (world.status.phase, world.status.last_checkpoint.step) == ("Suspended", 12)
    assert all(pod.deleting for pod in world.pods.values())
    world.spec = spec()
    assert world.start().counts == (2, 0, 0)
    assert (world.records.requests, world.condition("Suspended").status) == ({}, "False")


def test_a_job_created_suspended_gets_no_pods_and_no_clock():
    world = World(suspend=True, activeDeadlineSeconds=10)
    world.settle()
    world.settle(3600)
    assert (world.status.phase, world.created) == ("Suspended", [])
    world.spec = spec(activeDeadlineSeconds=10)
    assert world.start().settle().requeue_after_seconds == 10


@pytest.mark.parametrize(
    ("change", "asked", "saved"),
    [
        ({"template.spec.containers.0.image": "newer"}, "manual", "manual"),
        ({"template.spec.containers.0.image": "newer"}, "manual", "stop"),
        ({"ranksPerWorker": 2}, "resize", "resize"),
    ],
)
def test_a_changed_spec_saves_and_restarts_with_it(change, asked, saved):
    world = World().start()
    world.spec = spec(**change)
    world.settle()
    assert world.records.requests["spec"].reason == asked
    world.interrupt(12, saved)
    cause = "Resized" if asked == "resize" else "SpecChanged"
    assert (world.end.cause, world.start().counts) == (cause, (2, 0, 0))
    assert {pod.revision for pod in world.pods.values()} == {world.spec.revision}


def test_a_changed_policy_needs_no_restart():
    world = World().start()
    world.spec = spec(**{"checkpoint.keep": 7, "checkpoint.every": "90s"})
    world.settle()
    policy = world.attempt.policy
    assert (policy.keep, policy.every_seconds, world.records.requests) == (7, 90, {})


@pytest.mark.parametrize("ranks", ["save", "are stuck", "are out of reach"])
def test_the_deadline_asks_for_a_save_and_fails_the_job_whatever_comes_of_it(ranks):
    world = World(activeDeadlineSeconds=100).start()
    assert world.settle(99).requeue_after_seconds == 1
    world.settle(1)
    assert (world.status.phase, world.records.requests["spec"].interrupts) == ("Running", True)
    if ranks == "save":
        world.interrupt(12, "stop")
    else:
        world.connected = ranks == "are stuck"
        world.settle(601)
        world.settle(61)
    assert (world.status.phase, world.status.failures) == ("Failed", 0)
    assert "activeDeadlineSeconds" in world.condition("Failed").message


@pytest.mark.parametrize("ttl", [0, 100, None])
def test_a_finished_job_is_deleted_after_its_ttl(ttl):
    world = World(ttlSecondsAfterFinished=ttl).start()
    world.complete()
    assert world.settle(99).requeue_after_seconds == (1 if ttl else None)
    assert world.deleted == (ttl == 0)
    world.settle(1)
    assert world.deleted == (ttl is not None)


def test_a_finished_jobs_pods_are_told_to_end_and_are_deleted_only_if_they_do_not():
    world = World().start()
    world.complete()
    assert (world.status.phase, world.attempt.exit_code) == ("Succeeded", 0)
    world.terminate(0, disrupted=False, exit_code=0)
    world.settle(31)
    assert [pod.deleting for pod in world.pods.values()] == [False, True]


def test_a_crash_between_the_status_write_and_the_store_write_counts_nothing_twice():
    world = World().start()
    world.exit(1, 1)
    world.settle()
    world.exit(0, 1)
    for worker in (0, 1):
        world.report(worker, ending=True)
    world.status = world.plan().status
    assert (world.status.failures, world.attempt.stage) == (1, "ending")
    (closing,) = world.plan().actions
    world.act(closing)
    assert keys.TOKEN not in world.records.raw
    assert (world.start().counts, len(world.status.history)) == ((2, 0, 1), 1)


def test_an_attempt_that_the_status_lacks_is_adopted():
    world = World().start()
    world.fail()
    stale = world.status
    running = world.start().attempt
    result = world.plan(status=stale)
    assert (result.status.phase, result.status.attempts, result.actions) == ("Running", 2, [])
    assert world.attempt == running


def test_a_stale_cache_cannot_start_an_attempt_twice():
    world = World()
    world.settle()
    world.get_ready()
    status, records = world.status, world.records
    world.settle()
    store = dict(world.store)
    (second_start,) = world.plan(status, records).actions
    world.act(second_start)
    assert world.store == store


def test_a_stale_cache_does_not_end_a_healthy_attempt():
    world = World().start()
    world.fail()
    stale = world.records
    store = dict(world.start().store)
    result = world.plan(records=stale)
    for action in (*result.relays, *result.actions):
        world.act(action)
    assert (result.status.phase, len(result.status.history), world.store) == ("Running", 1, store)


def test_pods_that_are_not_seen_yet_are_asked_for_under_the_same_names():
    world = World()
    names = [action.name for action in world.plan().actions]
    world.now += 5
    assert [action.name for action in world.plan().actions] == names
    assert len(set(names)) == 2


def test_a_wiped_store_restarts_the_job_for_free():
    world = World(maxFailures=0).start()
    world.save(10)
    world.settle()
    world.store.clear()
    world.settle()
    world.settle(30)
    assert (world.end.cause, world.start().counts) == ("StoreReset", (2, 0, 0))
    assert world.attempt.must_resume
