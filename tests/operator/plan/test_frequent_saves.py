"""Tests what the status says of frequent saves, and the lost steps after a resume from one."""

from dataclasses import replace

import pytest

from laststep_common.protocol.messages import Decision
from laststep_operator.controller.predicates import is_only_progress
from laststep_operator.plan.objects import Notice
from laststep_store.schema import keys
from laststep_store.schema.records import FrequentReport
from tests.operator.plan.test_protected_status import (
    begin_attempt,
    lose_a_worker,
    lost,
    messages,
    resume,
)
from tests.operator.plan.world import World, spec

PERCENT = "checkpoint.frequentSavePercent"
NO_STATE = "it needs a laststep.torch.State"


def saving_frequently(every=5, **changes):
    """A job at step 238, whose step 10 is durable and whose peers hold step 235."""
    world = World(**changes).start()
    world.save(10)
    decisions = (Decision(1, 12, "periodic", frequent_steps=every),)
    world.put(keys.ROUNDS, replace(world.records.rounds, closed=1, decisions=decisions))
    for worker in 0, 1:
        world.report(worker, step=238, copies=(), frequent=FrequentReport(235))
    world.settle()
    return world


@pytest.mark.parametrize(
    ("changes", "budget"),
    [({}, 0.02), ({PERCENT: 10}, 0.1), ({PERCENT: 0}, 0), ({"checkpoint.every": "never"}, 0)],
)
def test_the_budget_reaches_a_running_attempt(changes, budget):
    world = World(**{PERCENT: 50}).start()
    assert world.attempt.policy.frequent_budget == 0.5
    world.spec = spec(**changes)
    world.settle()
    assert world.attempt.policy.frequent_budget == budget
    assert (world.records.requests, world.counts) == ({}, (1, 0, 0))


@pytest.mark.parametrize(("every", "text"), [(1, "every step"), (5, "every 5 steps")])
def test_the_status_gives_the_interval_and_the_steps_at_risk(every, text):
    shown = saving_frequently(every).status.loss_protection
    assert (shown.by, shown.every_steps, shown.steps_at_risk) == ("FrequentSaves", every, 3)
    assert shown.message == f"frequent saves to a peer's memory, {text}; no rescue: {NO_STATE}"


@pytest.mark.parametrize(
    ("changes", "report", "why"),
    [
        ({"checkpoint.every": "never"}, {}, "spec.checkpoint.every is never"),
        ({PERCENT: 0}, {}, "spec.checkpoint.frequentSavePercent is 0"),
        ({"checkpoint.peerCopies": "Never"}, {}, "peerCopies set to Never"),
        ({}, {"copies": None}, "worker 1: its pod is of an earlier laststep release"),
        ({}, {}, "worker 1: the script's state allows no frequent saves"),
        ({}, {"unprotected": "no other node has a pod"}, "worker 1: no other node has a pod"),
        ({}, {"frequent": FrequentReport(problem="no room")}, "worker 1: no room"),
        ({}, {"frequent": FrequentReport(235, problem="no room")}, "worker 1: no room"),
        ({}, {"frequent": FrequentReport()}, "frequent saves have yet to begin"),
    ],
)
def test_the_status_says_why_only_regular_checkpoints_protect_a_job(changes, report, why):
    world = saving_frequently(**changes)
    world.report(0, step=240)
    world.report(1, **{"step": 240, "frequent": None} | report)
    world.settle()
    shown = world.status.loss_protection
    assert (shown.by, shown.every_steps, shown.steps_at_risk) == ("Checkpoints", None, 230)
    assert shown.message.startswith("only regular checkpoints: ")
    assert shown.message.endswith(why)


def test_a_notice_pauses_frequent_saves_and_a_restart_clears_the_field():
    world = saving_frequently()
    world.notify(1, Notice("taint", lead_seconds=120))
    assert "pause while a worker has a notice" in world.status.loss_protection.message
    lose_a_worker(world)
    assert world.status.loss_protection is None


def test_frequent_saves_cause_no_status_write():
    world = saving_frequently()
    before = world.status
    for worker in 0, 1:
        world.report(worker, frequent=FrequentReport(238))
    world.settle()
    assert world.status == before
    for worker in 0, 1:
        world.report(worker, step=239)
    world.settle()
    assert world.status.loss_protection.steps_at_risk == 1
    assert is_only_progress(before, world.status)


@pytest.mark.parametrize(
    ("resumed", "steps", "note", "event"),
    [
        (235, 3, "", None),
        (237, 1, "; the next attempt found a whole save of step 237", "Recovered"),
        (240, 0, "; the next attempt found a whole save of step 240", "Recovered"),
        (230, 8, "; the save of step 235 was only in the pods, and is lost", "CheckpointLost"),
        (10, 228, "; the save of step 235 was only in the pods, and is lost", "CheckpointLost"),
    ],
)
def test_the_lost_steps_are_those_after_the_frequent_save_that_is_resumed(
    resumed, steps, note, event
):
    world = saving_frequently()
    lose_a_worker(world)
    cause = "worker 1 on node-1 was lost without notice"
    assert messages(world, "WorkerLost") == [
        f"Attempt 1 ended at step 238, with up to 3 steps lost: {cause}"
    ]
    begin_attempt(world)
    resume(world, resumed)
    assert (lost(world), world.end.steps_lost, world.end.message) == (steps, steps, cause + note)
    corrections = [reason for reason in ("Recovered", "CheckpointLost") if messages(world, reason)]
    assert corrections == ([event] if event else [])


def test_a_job_that_fails_loses_its_frequent_saves():
    world = saving_frequently(maxFailures=0)
    world.fail()
    assert (world.status.phase, world.end.steps_lost, lost(world)) == ("Failed", 228, 228)


def test_the_lost_steps_are_final_at_once_if_the_job_makes_no_frequent_saves():
    world = World(**{PERCENT: 0}).start()
    world.save(10)
    for worker in 0, 1:
        world.report(worker, step=238, copies=(), frequent=FrequentReport())

    lose_a_worker(world)

    assert (world.status.totals.steps_lost, world.status.totals.steps_unconfirmed) == (228, 0)
