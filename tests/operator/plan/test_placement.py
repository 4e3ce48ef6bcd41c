"""Tests where replacements may go, and what the status says while they do not come."""

import signal
from dataclasses import replace

from laststep_operator.plan.objects import Node, Notice, Termination
from laststep_store.schema import keys
from laststep_store.schema.records import Report
from tests.operator.plan.world import World

NOTICE = Notice("taint example.com/going")
GOING = frozenset({"example.com/going"})


def preempted(world, **node):
    left = world.pod(1).node
    world.change_node(1, notices=(NOTICE,), **node)
    world.interrupt(11)
    return left


def test_a_node_that_a_taint_bars_is_not_excluded_by_name():
    """Karpenter would provision nothing for such a pod."""
    world = World().start()
    preempted(world, blocking_taints=GOING)
    assert world.created[-1].excluded_nodes == frozenset()


def test_a_node_is_excluded_if_the_pod_tolerates_its_taint():
    world = World(**{"template.spec.tolerations": [{"operator": "Exists"}]}).start()
    left = preempted(world, blocking_taints=GOING)
    assert world.created[-1].excluded_nodes == {left}


def test_other_jobs_nodes_are_not_excluded():
    world = World()
    world.nodes["far"] = Node("far", notices=(NOTICE,))
    world.settle()
    assert {action.excluded_nodes for action in world.created} == {frozenset()}


def test_a_pod_that_its_kubelet_rejects_is_named_and_its_node_avoided():
    world = World()
    world.settle()
    world.nodes["broken"] = Node("broken")
    rejection = Termination(True, None, "UnexpectedAdmissionError", "no healthy devices")
    world.change(next(iter(world.pods.values())), node="broken", termination=rejection)

    world.settle(10)

    assert world.created[-1].avoid_nodes == {"broken"}
    assert world.condition("WorkersReady").reason == "Rejected"
    assert world.status.message == "broken: UnexpectedAdmissionError: no healthy devices"


def test_a_waiting_survivor_outlasts_a_restart_of_its_sidecar():
    world = World(placementTimeout="2h").start()
    survivor = world.pod(0)
    preempted(world)
    world.put(keys.REPORTS + survivor.uid, Report())

    world.settle(3600)

    assert not world.pods[survivor.uid].deleting


def test_a_sidecar_that_is_away_shows_in_a_condition_and_an_event():
    world = World().start()
    world.lapse(1)
    world.settle()

    saving = world.condition("Saving")
    assert (world.status.phase, saving.status, saving.reason) == ("Running", "False", "SidecarAway")
    assert "worker 1" in saving.message
    assert "SidecarAway" in {event.reason for event in world.events.values()}


def test_ranks_that_nccl_aborts_bring_out_the_stacks_and_blame_no_node():
    world = World()
    for _ in range(2):
        world.start()
        world.exit(0, -signal.SIGABRT)
        world.settle()
        assert world.attempt.dump_stacks
        world.answer()
    world.settle(60)

    assert world.counts == (3, 0, 2)
    assert len(world.created) == 2


def test_a_fatal_exit_code_holds_when_the_whole_container_is_killed():
    world = World(exitCodes={"fatal": [137]}).start()
    world.terminate(1, False, exit_code=137, reason="OOMKilled")
    world.answer()

    assert (world.status.phase, world.end.signal) == ("Failed", "OOMKilled")


def test_preemptions_that_get_nowhere_back_off_but_never_fail():
    world, pauses = World(maxFailures=0), []
    for _ in range(7):
        world.start(step=0)
        world.terminate(1, True)
        world.answer()
        until = world.status.next_attempt_time
        pauses.append(until.timestamp() - world.now if until else 0)

    assert pauses == [0, 0, 0, 0, 0, 2, 4]
    assert world.counts == (7, 7, 0)


def test_events_name_a_damaged_file_and_a_folder_without_its_marker():
    world = World().start()
    found = {"set_aside": ("step-1/weights is missing",), "spared": ("step-2",)}
    world.put(keys.CHECKPOINT_STATE, replace(world.records.checkpoint_state, **found))
    world.settle()

    said = {event.reason: event.message for event in world.events.values()}
    assert "step-1/weights is missing" in said["CheckpointDamaged"]
    assert said["Uncommitted"].startswith("step-2 has a manifest")
