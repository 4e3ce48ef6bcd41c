"""Tests `spec.spares`: pods without a number, which take the place of any worker."""

from dataclasses import replace

import pytest

from laststep_operator.plan.actions import LabelWorker
from laststep_operator.plan.objects import Notice, Termination
from laststep_store.schema import keys
from laststep_store.schema.record_cache import Transaction
from tests.operator.plan.test_gangs import KUEUE, GangWorld
from tests.operator.plan.test_peers import ListeningWorld
from tests.operator.plan.world import KEY, World, spec

TAINT = Notice("taint", lead_seconds=120)
NO_NODE = "Unschedulable: 0/3 nodes are available"


def with_ready_spares(kind=World, **changes):
    world = kind(**{"workers": 3, "spares": 1} | changes).start()
    for spare in world.spares:
        world.bring_up(spare)
    world.settle()
    return world


def lose(world, *workers):
    """Ends the attempt by the death of the workers' nodes, and plans no further."""
    for worker in workers:
        world.lapse(worker)
        world.change_node(worker, ready=False)
    world.fail(next(each for each in range(3) if each not in workers))
    assert world.end.cause == "WorkerLost"


def survivors_answer(world):
    """The pods that are up see that the attempt has ended. No new pod starts."""
    for uid in world.records.alive:
        if not world.pods[uid].deleting:
            world.bring_up(world.pods[uid])


def counts(world):
    spares = world.status.spares
    return spares.wanted, spares.scheduled, spares.ready


def test_spares_are_created_once_the_workers_run_and_the_status_follows_them():
    world = World(spares=2)
    world.settle()
    assert (world.spares, counts(world)) == ([], (2, 0, 0))
    first, second = world.start().spares
    assert first.name.startswith("gpt-spare-")
    world.change(second, blocker=NO_NODE)
    world.bring_up(first, warming=True)
    world.settle()
    assert (counts(world), world.status.spares.message) == ((2, 1, 0), f"{second.name}: {NO_NODE}")
    world.change(second, blocker=None)
    world.get_ready(without=[0, 1])
    result = world.settle()
    assert (counts(world), world.status.spares.message) == ((2, 2, 2), None)
    assert (result.actions, result.requeue_after_seconds) == ([], None)


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_spare_takes_the_lost_workers_number_and_is_replaced(lost):
    world = with_ready_spares()
    members, (spare,) = list(world.attempt.members), world.spares
    lose(world, lost)
    survivors_answer(world)

    start = world.plan()
    assert [type(action) for action in start.actions] == [Transaction]
    assert (start.status.spares, start.suspect_nodes) == (world.status.spares, set())

    world.settle()
    members[lost] = spare.uid
    assert (list(world.attempt.members), world.attempt.workers) == (members, ())
    assert (world.pod(lost).worker, len(world.created)) == (lost, 5)
    assert (counts(world), world.status.totals.promotions) == ((1, 0, 0), 1)
    (event,) = [each for each in world.events.values() if each.reason == "SparePromoted"]
    assert event.message == f"The spare {spare.name} is now worker {lost} on {spare.node}"


def test_a_silent_worker_gets_the_spare_and_gives_it_back_if_it_answers_first():
    world = with_ready_spares()
    members, spares = world.attempt.members, world.spares
    world.lapse(1)
    world.fail(0)
    world.get_ready()
    world.settle()
    assert (world.attempt.number, world.attempt.members, world.spares) == (2, members, spares)


def test_a_spare_on_the_silent_workers_node_is_not_trusted():
    world = with_ready_spares()
    world.change(*world.spares, node=world.pod(1).node)
    world.lapse(1)
    world.fail(0)
    survivors_answer(world)
    world.settle()
    assert (world.status.attempts, [pod.worker for pod in world.replacements]) == (1, [1])


def test_a_noticed_worker_hands_over_to_the_spare_at_once():
    world = with_ready_spares(ListeningWorld)
    (spare,) = world.spares
    assert world.listed == [(0, False), (1, False), (2, False)]
    world.notify(1, TAINT)
    assert world.records.requests["notice"].interrupts
    assert world.listed == [(0, False), (1, True), (1, False), (2, False)]
    assert (len(world.spares), world.replacements) == (2, [])
    world.interrupt(11)
    assert (world.start(11).pod(1).uid, len(world.spares), len(world.created)) == (spare.uid, 1, 5)


def test_a_withdrawn_notice_leaves_the_spare_that_is_further_along():
    world = World(spares=1).start()
    world.bring_up(*world.spares, warming=True)
    spares = world.spares
    world.notify(1, TAINT)
    assert not world.records.requests["notice"].interrupts
    world.notify(1)
    assert (world.spares, world.counts) == (spares, (1, 0, 0))


def test_more_losses_than_spares_get_pods_of_their_own():
    world = with_ready_spares()
    (spare,) = world.spares
    lose(world, 1, 2)
    assert [pod.worker for pod in world.replacements] == [2]
    assert world.start().pod(1).uid == spare.uid


class UnlabeledWorld(World):
    """The API server does not take the label of a promoted spare."""

    def act(self, action):
        if not isinstance(action, LabelWorker):
            super().act(action)


def test_the_attempts_record_keeps_a_promotion_until_the_label_has_it():
    world = with_ready_spares(UnlabeledWorld)
    lose(world, 1)
    members = world.start().attempt.members
    assert world.pod(1).is_spare
    assert world.plan().actions == [LabelWorker(world.pod(1).name, members[1], 1)]
    world.notify(1, Notice("rebalance", hint=True))
    assert "worker 1 on" in world.records.requests["hint"].causes[0]
    world.fail(0)
    assert world.start().attempt.members == members


@pytest.mark.parametrize("kind", [World, UnlabeledWorld])
def test_a_promotion_survives_a_wiped_store(kind):
    world = with_ready_spares(kind)
    lose(world, 1)
    members = world.start().attempt.members
    world.store.clear()
    world.settle()
    assert world.end.cause == "StoreReset"
    assert world.start().attempt.members == members


def test_a_ready_spare_does_not_displace_a_survivor_that_is_slow_to_stop():
    world = with_ready_spares()
    members = world.attempt.members
    world.store.clear()
    world.settle()
    world.settle()
    world.get_ready(without=[1])
    world.settle(5)
    assert world.status.attempts == 1
    assert world.start().attempt.members == members


@pytest.mark.parametrize("why", ["notice", "dead node", "deletion"])
def test_a_spare_that_goes_is_replaced_and_training_is_undisturbed(why):
    world = with_ready_spares()
    (spare,) = world.spares
    node = world.nodes[spare.node]
    if why == "notice":
        world.nodes[node.name] = replace(node, notices=(TAINT,))
    elif why == "deletion":
        world.change(spare, deleting=True, notices=(Notice("pod deletion"),))
    else:
        del world.store[KEY.prefix + keys.ALIVE + spare.uid]
        assert world.settle().suspect_nodes == {node.name}
        world.nodes[node.name] = replace(node, heartbeat=world.now - 20)
    world.settle()
    (new,) = world.spares
    assert world.pods[spare.uid].deleting
    assert new.excluded_nodes == (set() if why == "deletion" else {node.name})
    assert (world.records.requests, world.status.totals.notices) == ({}, {})
    assert world.counts == (1, 0, 0)


def test_a_crashed_spare_is_no_failure_stands_in_for_nobody_and_is_replaced_slowly():
    world = with_ready_spares(maxFailures=0)
    (spare,) = world.spares
    world.change(spare, termination=Termination(False, 1, "Error"), finished=True)
    world.settle(60)
    assert world.status.spares.message == f"{spare.name} ended: Error: exit code 1"
    world.notify(1, Notice("scheduler", urgent=True))
    world.interrupt(11)
    assert [pod.worker for pod in world.replacements] == [1]
    world.start(without=[spare.worker])
    assert (world.counts, len(world.created)) == ((2, 1, 0), 5)
    world.settle(300)
    assert (world.pods[spare.uid].deleting, len(world.spares)) == (True, 1)


def test_spares_are_deleted_when_the_job_is_suspended_or_finishes():
    world = with_ready_spares()
    world.spec = spec(workers=3, spares=1, suspend=True)
    world.interrupt(11, "suspend")
    world.settle()
    assert (world.status.phase, world.spares, world.status.spares) == ("Suspended", [], None)

    world = with_ready_spares()
    world.complete()
    assert (world.status.phase, world.spares, world.status.spares) == ("Succeeded", [], None)
    assert not world.pod(0).deleting


@pytest.mark.parametrize("gang", [None, {"kind": "Volcano"}])
def test_changing_the_number_of_spares_restarts_nothing(gang):
    world = with_ready_spares(gang=gang)
    ready = world.spares
    for count in 3, 1:
        world.spec = spec(workers=3, spares=count, gang=gang)
        world.settle()
        assert len(world.spares) == count
    assert (world.spares, world.records.requests) == (ready, {})
    assert ready[0].group == world.pod(0).group


def test_the_only_node_that_comes_goes_to_a_worker_even_if_the_spare_gets_it():
    world = World(spares=1).start()
    (pending,) = world.spares
    world.notify(1, TAINT)
    (younger,) = [pod for pod in world.spares if pod != pending]
    assert world.replacements == []
    world.bring_up(younger)
    world.interrupt(11)
    survivors_answer(world)
    world.settle()
    assert (world.pod(1).uid, world.spares) == (younger.uid, [pending])


@pytest.mark.parametrize(
    ("changes", "wait"),
    [({"sparePriorityClassName": "low"}, 0), ({"fallback": {"nodeSelector": {}}}, 301)],
    ids=["lower priority", "fallback"],
)
def test_a_worker_does_not_rely_on_a_pending_spare_that_has_fewer_nodes_to_go_to(changes, wait):
    world = World(spares=1, **changes).start()
    world.change(*world.spares, blocker=NO_NODE)
    world.settle(3600)
    assert world.status.placement is None
    world.terminate(1, disrupted=True)
    world.answer()
    world.settle(wait)
    assert [(pod.worker, bool(pod.fallback)) for pod in world.replacements] == [(1, bool(wait))]
    assert [pod.fallback for pod in world.spares] == [""]


def test_an_elastic_job_grows_onto_its_spare():
    world = World(workers=3, minWorkers=2, spares=1, resizeDelay="0s").start(without=[2])
    (spare,), (pending,) = world.spares, world.replacements
    world.bring_up(spare)
    world.interrupt(11, "resize")
    survivors_answer(world)
    world.settle()
    assert (world.pod(2).uid, world.pods[pending.uid].deleting) == (spare.uid, True)


def test_a_spare_that_is_too_few_for_the_next_size_stays_and_replaces_a_member():
    sizes = {"workers": 4, "minWorkers": 2, "allowedWorkers": [2, 4], "resizeDelay": "0s"}
    world = World(spares=1, **sizes).start(without=[2, 3])
    world.bring_up(*world.spares)
    (spare,) = world.spares
    world.settle()
    world.settle(86_400)
    assert (world.spares, world.status.placement) == ([spare], None)
    world.notify(1, TAINT)
    world.interrupt(11)
    survivors_answer(world)
    world.settle()
    assert world.pod(1).uid == spare.uid


def test_a_notice_during_a_restart_is_met_by_the_spare():
    world = with_ready_spares()
    (spare,) = world.spares
    world.fail(0)
    world.notify(2, TAINT)
    survivors_answer(world)
    world.settle()
    assert (world.status.attempts, world.pod(2).uid) == (2, spare.uid)


def test_a_notice_during_a_restart_does_not_hold_up_an_elastic_job():
    world = World(workers=3, minWorkers=2).start()
    world.notify(1, TAINT)
    world.now += 20
    world.bring_up(*world.replacements)
    world.interrupt(11)
    world.notify(2, TAINT)
    survivors_answer(world)
    world.settle()
    assert (world.status.attempts, world.status.workers) == (2, 2)


@pytest.mark.parametrize("second", [0, 2])
def test_a_notice_during_a_restart_does_not_wait_for_the_next_spare(second):
    world = with_ready_spares(minWorkers=2)
    (spare,) = world.spares
    world.notify(1, TAINT)
    world.settle()
    world.now += 3
    world.interrupt(11)
    world.notify(second, TAINT)
    survivors_answer(world)
    world.settle()
    assert (world.status.attempts, world.status.workers) == (2, 2)
    assert world.attempt.worker_at(world.attempt.members.index(spare.uid)) == 1


def test_a_notice_before_the_ranks_have_resumed_does_not_hold_up_an_elastic_job():
    world = World(workers=3, minWorkers=2).start()
    world.save(10)
    world.fail(0)
    world.start(joined=False)
    world.notify(2, TAINT)
    for worker in range(3):
        world.exit(worker, -15, ordered=True)
        world.report(worker, {"signalled": True})
    world.settle()
    assert world.end.cause == "Preempted"
    survivors_answer(world)
    world.settle()
    assert (world.status.attempts, world.status.workers) == (3, 2)


def test_the_time_of_spares_is_counted_beside_the_jobs_own():
    world = with_ready_spares(spares=2)
    before = sum(world.status.goodput.at(world.now).values())
    world.now += 100
    world.complete()
    assert world.status.goodput.spare_seconds == 200
    assert sum(world.status.goodput.at(world.now).values()) == before + 100


def test_kueue_admits_the_spares_with_the_workers_and_refills_a_dead_nodes_place():
    world = GangWorld(workers=3, spares=1)
    world.settle()
    assert (len(world.created), len(world.groups)) == (4, 1)
    world.start()
    lost, (spare,) = world.pod(1), world.spares
    world.lapse(1)
    world.change_node(1, heartbeat=world.now - 20)
    world.fail(0)
    survivors_answer(world)
    world.settle()
    assert (world.pod(1).uid, world.spares) == (spare.uid, [])
    world.nodes[lost.node] = replace(world.nodes[lost.node], ready=False)
    world.settle()
    assert (lost.uid in world.pods, len(world.spares)) == (False, 1)
    assert (len(world.groups), world.status.phase) == (1, "Running")


def test_under_kueue_a_notice_does_not_wait_for_the_old_pod_to_end():
    world = GangWorld(workers=3, spares=1).start()
    leaving, (spare,) = world.pod(1), world.spares
    world.notify(1, TAINT)
    world.interrupt(11)
    survivors_answer(world)
    world.settle()
    assert (world.pod(1).uid, world.spares) == (spare.uid, [])
    world.end_pod(leaving)
    assert (len(world.spares), len(world.groups)) == (1, 1)


def test_under_kueue_the_number_of_spares_is_part_of_the_revision():
    assert spec(gang=KUEUE, spares=1).revision != spec(gang=KUEUE).revision
    assert spec(spares=1, sparePriorityClassName="low").revision == spec().revision
