"""Tests how preemption notices and hints become save requests."""

import pytest

from laststep_operator.plan.objects import Notice
from tests.operator.plan.world import World

TAINT, CORDON = Notice("taint", lead_seconds=120), Notice("cordon", hint=True)


def request(world, slot="notice"):
    return world.records.requests.get(slot)


def test_a_notice_is_relayed_without_waiting_for_the_status():
    world = World().start()
    world.change_node(1, notices=(TAINT,))
    (relay,) = world.plan().relays
    world.act(relay)
    asked = request(world)
    assert (asked.reason, asked.token) == ("preemption", world.attempt.token)


def test_a_notice_saves_restarts_away_from_the_node_and_loses_no_step():
    world = World(maxFailures=0, handoverTimeout="0s").start()
    world.notify(1, TAINT)
    world.interrupt(12)
    end = world.end
    assert (end.cause, end.node, end.step, end.steps_lost) == ("Preempted", "node-1", 12, 0)
    assert [(pod.worker, pod.excluded_nodes) for pod in world.created[2:]] == [(1, {"node-1"})]
    world.start(12)
    assert (world.counts, request(world), world.attempt.must_resume) == ((2, 1, 0), None, True)
    told = [event.reason for event in world.events.values()]
    assert told == ["Started", "Notice", "SyncStep", "Committed", "Preempted", "Started"]


def test_a_notice_that_repeats_is_one_request_timed_from_its_first_sight():
    world = World().start()
    world.notify(1, TAINT)
    first = request(world)
    assert first.deadline == world.now + 120
    assert world.settle(50).relays == []
    assert request(world) == first


@pytest.mark.parametrize(
    ("second", "deadline", "worker"),
    [({"lead_seconds": 30}, 40, 0), ({"lead_seconds": 115}, 120, 1), ({"deadline": 15}, 15, 0)],
    ids=str,
)
def test_of_notices_that_overlap_the_earliest_deadline_wins(second, deadline, worker):
    world = World().start()
    began = world.now
    world.notify(1, TAINT)
    first = request(world)
    world.now += 10
    absolute = {"deadline": began + second["deadline"]} if "deadline" in second else second
    world.notify(0, Notice("event", **absolute))
    both = request(world)
    assert (both.id, both.deadline - began, both.worker) == (first.id, deadline, worker)
    world.interrupt(12)
    assert (world.counts, len(world.created)) == ((1, 1, 0), 4)


def test_a_notice_withdrawn_before_its_round_costs_no_restart():
    world = World().start()
    world.notify(1, TAINT)
    world.notify(1)
    world.settle(600)
    assert (request(world), world.status.phase, world.counts) == (None, "Running", (1, 0, 0))


def test_a_notice_withdrawn_after_its_round_keeps_every_pod():
    world = World(handoverTimeout="0s").start()
    world.notify(1, TAINT)
    world.decide(12)
    world.notify(1)
    world.interrupt(12)
    assert "taint" in world.end.message
    assert (world.start().counts, len(world.created)) == ((2, 1, 0), 2)


def test_a_notice_during_a_restart_replaces_the_pod_and_counts_nothing():
    world = World().start()
    world.fail()
    world.notify(0, TAINT)
    assert (world.start().pod(0).node, world.counts) == ("node-2", (2, 0, 1))


@pytest.mark.parametrize(
    ("decided", "activity", "why"),
    [
        (False, "step", "did not all answer"),
        (True, "section:eval", "still in section:eval"),
        (True, "save", "took longer than the notice"),
    ],
)
def test_a_missed_save_is_recorded_with_its_reason(decided, activity, why):
    world = World(maxFailures=0).start()
    world.save(4)
    for worker in (0, 1):
        world.report(worker, step=10, activities=(activity,))
    world.notify(1, TAINT)
    if decided:
        world.decide(11)
    world.terminate(1, disrupted=True)
    world.answer()
    assert (world.end.cause, world.end.steps_lost, world.counts) == ("Preempted", 6, (1, 1, 0))
    assert why in world.end.message


def test_a_hint_is_one_save_and_no_restart_and_a_later_notice_still_counts():
    world = World().start()
    world.notify(1, CORDON)
    hint = request(world, "hint")
    assert (hint.reason, hint.interrupts) == ("hint", False)
    world.save(11, "hint")
    world.settle(3600)
    assert (request(world, "hint"), world.counts) == (hint, (1, 0, 0))
    world.fail(0)
    assert (request(world.start(), "hint"), len(world.created)) == (hint, 2)
    world.notify(1, CORDON, TAINT)
    assert request(world).reason == "preemption"


def test_a_hint_that_comes_again_is_a_new_one():
    world = World().start()
    world.notify(1, CORDON)
    first = request(world, "hint")
    world.notify(1)
    world.notify(1, CORDON)
    assert request(world, "hint").id != first.id


def test_a_notice_for_somebody_elses_node_is_nothing():
    world = World().start()
    world.notify(1, TAINT)
    world.interrupt(12)
    assert world.start().settle(600).relays == []
    assert world.records.requests == {}
