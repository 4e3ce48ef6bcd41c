"""Tests how a save that is protected, but not durable yet, counts when an attempt ends."""

from dataclasses import replace

import pytest

from laststep_common.protocol.messages import Committed, Save
from laststep_operator.api.commands import FORCE
from laststep_operator.plan.attempt.save_policy import automatic_interval
from laststep_operator.plan.objects import Notice
from laststep_store.schema import keys
from laststep_store.schema.records import Commit, Copy, Protected, SaveMetrics
from tests.operator.plan.world import World, spec

TAINT = Notice("taint", lead_seconds=120)


def change_state(world, **changes):
    world.put(keys.CHECKPOINT_STATE, replace(world.records.checkpoint_state, **changes))


def protect(world, step, reason="periodic", ends_attempt=False):
    save = Save(world.records.checkpoint_state.settled, step, reason, interrupts=ends_attempt)
    change_state(world, protected=Protected("new", save, 9, world.now, 1.0, ends_attempt))


def resume_from_pods(world, step, **how):
    protect(world, step)
    resume = Committed("new", "new", step, "periodic", 2, **how)
    change_state(world, resume=resume, inherited=("new",))


def commit_inherited(world, step):
    world.put(
        keys.COMMITS + "new", Commit("new", "new", 0, step, "periodic", world.now, 2, "", True)
    )
    change_state(world, protected=None, inherited=())
    world.settle()


def test_an_attempt_that_hands_over_a_protected_save_is_preempted_and_loses_nothing():
    world = World(handoverTimeout="0s").start()
    world.notify(1, TAINT)
    world.decide(12)
    protect(world, 12, "preemption", ends_attempt=True)
    world.settle()
    assert world.status.phase == "Running", "the script's finally blocks get their time"
    world.exit(0, 75)
    world.exit(1, 75)
    world.settle()
    assert (world.end.cause, world.end.step, world.end.steps_lost) == ("Preempted", 12, 0)
    assert "missed" not in world.end.message
    assert world.start(12).counts == (2, 1, 0)


@pytest.mark.parametrize(
    ("committed", "protected", "resumed", "lost"),
    [(10, None, None, 40), (10, 30, None, 20), (None, 30, None, 20), (10, None, 45, 5)],
    ids=["durable only", "protected later", "protected only", "resumed from the pods"],
)
def test_lost_steps_count_from_the_newest_safe_save(committed, protected, resumed, lost):
    world = World().start()
    if committed:
        world.save(committed)
    if protected:
        protect(world, protected)
    if resumed:
        change_state(world, resume=Committed("new", "new", resumed, "periodic", 2))
    world.report(0, step=50)
    world.report(1, step=50)
    world.fail()
    assert (world.end.step, world.end.steps_lost) == (50, lost)


@pytest.mark.parametrize(("protected", "lost"), [(12, 0), (7, 5)])
def test_a_failed_upload_loses_no_steps_of_a_protected_save(protected, lost):
    world = World(handoverTimeout="0s").start()
    world.notify(1, TAINT)
    protect(world, protected)
    world.interrupt(12, error="no answer")
    assert (world.end.cause, world.end.steps_lost) == ("Preempted", lost)
    assert ("the save was missed: no answer" in world.end.message) == bool(lost)


@pytest.mark.parametrize(
    ("then", "cause"), [("commit", "Completed"), ("abandon", "WorkerLost"), ("force", "Fatal")]
)
def test_a_job_that_resumes_its_final_save_succeeds_only_once_that_is_durable(then, cause):
    world = World().start(100)
    resume_from_pods(world, 100, end="total")
    world.exit(0, 0)
    world.exit(1, 0)
    world.settle(3600)
    assert (world.status.phase, world.attempt.stage) == ("Running", "running")
    if then == "commit":
        commit_inherited(world, 100)
    else:
        if then == "force":
            world.commands = {FORCE: "now"}
        else:
            change_state(world, protected=None, inherited=())
        world.answer()
    assert world.end.cause == cause


def test_a_rollback_to_an_inherited_save_waits_for_its_commit():
    world = World().start(30)
    change_state(world, inherited=("new",))
    world.report(0, copies=(Copy("new", 0, 0, Save(0, 20, "periodic")),))
    world.spec = spec(**{"checkpoint.rollback": {"step": 20}})
    world.settle()
    assert world.condition("RolledBack").reason == "InProgress"
    assert not world.records.requests
    commit_inherited(world, 20)
    assert world.records.requests["spec"].interrupts


@pytest.mark.parametrize(
    ("protect_seconds", "report", "noticed", "after"),
    [
        (2, {}, [1], 108),
        (None, {}, [1], 54),
        (2, {"unprotected": "no room"}, [1], 54),
        (2, {"copies": None}, [1], 54),
        (2, {}, [0, 1], 54),
    ],
    ids=["protected", "durable first", "no room", "earlier release", "all leave"],
)
def test_a_handover_reserves_time_for_the_path_that_its_save_takes(
    protect_seconds, report, noticed, after
):
    world = World().start()
    metrics = SaveMetrics(last_save_seconds=20, last_protect_seconds=protect_seconds)
    world.put(keys.SAVE_METRICS, metrics)
    world.report(0, step_seconds=1.0, copies=())
    world.report(1, **{"copies": ()} | report)
    for worker in noticed:
        world.notify(worker, TAINT)
    assert world.records.requests["notice"].switch_at == world.now + after


@pytest.mark.parametrize(
    ("upload", "seconds"),
    [(None, 300), (10, 300), (330, 420), (20_000, 3600)],
    ids=["storage off", "quick", "slow", "after an outage"],
)
def test_the_automatic_interval_of_protected_saves_leaves_time_for_the_upload(upload, seconds):
    metrics = SaveMetrics(last_save_seconds=upload, last_stall_seconds=1, last_protect_seconds=5)
    assert automatic_interval(metrics, 6 * 3600)[0] == seconds


def test_peer_copies_changes_only_with_the_next_attempt():
    world = World().start()
    world.spec = spec(**{"checkpoint.peerCopies": "Never"})
    world.settle()
    assert (world.attempt.policy.peer_copies, world.records.requests) == ("auto", {})
    world.fail()
    assert (world.start().attempt.policy.peer_copies, len(world.created)) == ("never", 2)


def test_an_attempt_of_an_earlier_release_keeps_its_record():
    world = World().start()
    old = replace(world.attempt, policy=replace(world.attempt.policy, peer_copies="never"))
    world.put(keys.ATTEMPT, old)
    assert world.plan().actions == []
