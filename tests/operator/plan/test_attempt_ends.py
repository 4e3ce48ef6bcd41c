"""Tests the cause that is recorded for an attempt's end, and what it does to the job."""

from dataclasses import replace

import pytest

from laststep_common.protocol.messages import SIGTERM_NOTE, Exit
from laststep_operator.api.status import MAX_HISTORY
from laststep_operator.plan.objects import Notice, Termination
from laststep_store.schema import keys
from laststep_store.schema.records import Hang, WatchdogState
from tests.operator.plan.world import World


def node_dies(world):
    world.lapse(1)
    world.change_node(1, ready=False)


def pod_vanishes(world):
    world.lapse(1)
    del world.pods[world.pod(1).uid]


def taint_then_death(world):
    world.notify(1, Notice("taint"))
    node_dies(world)


def sigterm_then_death(world):
    world.report(1, {"terminating": True})
    world.terminate(1, disrupted=False, exit_code=137)


def sigterm_then_death_without_a_sidecar(world):
    world.terminate(1, disrupted=False, exit_code=137, message=SIGTERM_NOTE + "\n")


@pytest.mark.parametrize("survivor_first", [True, False], ids=["exit first", "loss first"])
@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (node_dies, "WorkerLost"),
        (pod_vanishes, "WorkerLost"),
        (lambda world: world.terminate(1, disrupted=True, reason="Evicted"), "WorkerLost"),
        (taint_then_death, "Preempted"),
        (sigterm_then_death, "Preempted"),
        (sigterm_then_death_without_a_sidecar, "WorkerLost"),
    ],
)
def test_a_loss_is_no_failure_though_the_survivor_exits_1(loss, cause, survivor_first):
    world = World(maxFailures=0).start()
    if survivor_first:
        world.exit(0, 1)
        world.settle()
        world.report(0, ending=True)
        world.settle(5)
        assert world.status.history == []
    loss(world)
    world.exit(0, 1)
    world.answer()
    assert (world.end.cause, world.status.phase, world.counts) == (cause, "Restarting", (1, 1, 0))
    assert world.status.next_attempt_time is None


@pytest.mark.parametrize(
    ("exits", "blamed"),
    [
        ([{"code": 1}, {"code": 2, "ago": 1}], (1, 2, None)),
        ([{"code": 2, "ago": 1}, {"code": 1}], (0, 2, None)),
        ([{"code": 1, "ago": 1}, {"code": -9}], (1, 137, "SIGKILL")),
        ([{"code": 1}, {"code": -9, "out_of_memory": True}], (1, 137, "OOMKilled")),
        ([{"code": -9, "ordered": True, "ago": 1}, {"code": 3}], (1, 3, None)),
    ],
)
def test_the_first_cause_names_the_rank_its_node_and_its_last_lines(exits, blamed):
    world = World().start()
    for worker, exit in enumerate(exits):
        world.exit(worker, log=f"words of {worker}", **exit)
    world.answer()
    end, rank = world.end, blamed[0]
    assert (end.rank, end.exit_code, end.signal) == blamed
    assert (end.cause, end.node, end.log) == ("RankFailed", f"node-{rank}", f"words of {rank}")
    assert (world.counts, end.steps_lost) == ((1, 0, 1), 10)


def test_a_container_that_runs_out_of_memory_is_a_failure():
    world = World().start()
    world.terminate(1, disrupted=False, exit_code=137, reason="OOMKilled")
    world.fail(0)
    assert (world.end.cause, world.end.worker, world.end.signal) == ("RankFailed", 1, "OOMKilled")


def test_a_container_that_crashes_before_any_attempt_is_counted_once():
    world = World()
    world.settle(0.2)
    world.change(next(iter(world.pods.values())), termination=Termination(False, 127))
    world.settle(0.5)
    world.settle(10)
    assert (world.status.failures, len(world.created)) == (1, 3)


def test_a_hang_dumps_the_stacks_and_shows_the_odd_one_first():
    world = World(workers=3).start()
    world.put(
        keys.WATCHDOG_STATE, WatchdogState(world.attempt.token, {"step": 240}, Hang("step", 600))
    )
    world.settle()
    assert world.attempt.dump_stacks
    for worker, stack in enumerate(["all_reduce", "all_reduce", "next(loader)"]):
        world.exit(worker, -6, ordered=True, log=stack)
    world.answer()
    assert (world.end.cause, world.counts) == ("Hung", (1, 0, 1))
    assert world.end.log == "rank 2:\nnext(loader)\nrank 0, 1:\nall_reduce"
    assert world.start().attempt.policy.longest_seconds == {"step": 240}


@pytest.mark.parametrize(
    ("joined", "end_is_committed", "phase"),
    [(True, True, "Succeeded"), (True, False, "Restarting"), (False, False, "Succeeded")],
)
def test_exit_code_0_needs_a_committed_end_from_ranks_that_joined(joined, end_is_committed, phase):
    world = World().start(joined=joined)
    if end_is_committed:
        world.save(10, "final", end="total")
    world.exit(0, 0)
    world.fail(1, 0)
    assert world.status.phase == phase
    assert world.condition("Succeeded").status == str(phase == "Succeeded")


@pytest.mark.parametrize("joined", [True, False])
def test_an_interruption_never_looks_like_success(joined):
    world = World().start(joined=joined)
    world.notify(1, Notice("taint"))
    if joined:
        world.decide(11)
        world.save(11, "preemption", interrupts=True)
    for worker in (0, 1):
        world.report(worker, {"signalled": not joined})
        world.exit(worker, 0)
    world.settle()
    assert (world.status.phase, world.end.cause) == ("Restarting", "Preempted")


def test_a_failure_after_the_loop_is_a_failure():
    world = World().start()
    world.save(10, "final", end="total")
    world.exit(1, 0)
    world.fail(0, 1)
    assert (world.end.cause, world.end.rank) == ("RankFailed", 0)


@pytest.mark.parametrize(
    ("code", "cause", "phase", "failures"),
    [
        (42, "Fatal", "Failed", 1),
        (43, "FreeExit", "Restarting", 0),
        (-9, "FreeExit", "Restarting", 0),
        (44, "RankFailed", "Restarting", 1),
    ],
)
def test_exit_codes_can_be_declared_fatal_or_free(code, cause, phase, failures):
    world = World(exitCodes={"fatal": [42], "free": [43, 137]}).start()
    world.fail(code=code)
    assert (world.end.cause, world.status.phase, world.status.failures) == (cause, phase, failures)


def test_what_the_coordinator_finds_fatal_fails_the_job_at_once():
    world = World().start()
    world.put(
        keys.CHECKPOINT_STATE, replace(world.records.checkpoint_state, fatal="none can be loaded")
    )
    world.settle()
    assert (world.status.phase, world.status.message) == ("Failed", "none can be loaded")
    assert keys.TOKEN not in world.records.raw


def pause(world):
    resting = world.status.next_attempt_time
    return resting.timestamp() - world.now if resting else 0


@pytest.mark.parametrize("code", [1, 43], ids=["failures", "free exits"])
def test_the_first_restart_is_immediate_and_later_ones_back_off(code):
    world, pauses = World(maxFailures=99, exitCodes={"free": [43]}), []
    for _ in range(12):
        world.start().fail(code=code)
        pauses.append(pause(world))
    assert (pauses[:4], pauses[-1]) == ([0, 2, 4, 8], 300)
    world.get_ready()
    assert world.settle(299).requeue_after_seconds == 1
    assert world.status.phase == "Restarting"


@pytest.mark.parametrize("most", [0, 3])
def test_the_job_fails_at_max_failures_and_nothing_runs_again(most):
    world = World(maxFailures=most)
    for _ in range(most + 1):
        world.start().fail(log="the cause")
    assert (world.status.phase, world.counts) == ("Failed", (most + 1, 0, most + 1))
    final, created = world.status, len(world.created)
    world.pods.clear()
    world.store.clear()
    world.settle(3600)
    assert (world.status, len(world.created), world.end.log) == (final, created, "the cause")


@pytest.mark.parametrize(("saved", "phase"), [(11, "Restarting"), (10, "Failed")])
def test_only_a_commit_that_advances_the_step_forgives_failures(saved, phase):
    world = World(maxFailures=1).start()
    world.save(10)
    world.fail(0)
    world.start().save(saved)
    world.fail(1)
    assert (world.status.phase, world.status.failures, pause(world)) == (phase, 2, 0)


def test_a_node_that_keeps_failing_the_job_is_avoided():
    world = World()
    world.start().fail(1)
    assert len(world.created) == 2
    world.start().fail(1)
    world.start()
    assert [world.pod(worker).node for worker in (0, 1)] == ["node-0", "node-2"]
    assert world.created[-1].avoid_nodes == {"node-1"}
    assert world.created[-1].excluded_nodes == set(), "it may be the only one"


def test_history_is_bounded_and_the_counters_are_not():
    world = World(maxFailures=99)
    for _ in range(MAX_HISTORY + 3):
        world.start().fail(log="x" * 100_000)
    assert [end.attempt for end in world.status.history] == list(range(4, MAX_HISTORY + 4))
    assert world.status.failures == MAX_HISTORY + 3
    assert len(world.status.model_dump_json()) < 64_000


@pytest.mark.parametrize(
    ("stalled", "node", "lost"),
    [
        (False, {"ready": False}, False),
        (True, {}, False),
        (True, {"heartbeat": 5}, False),
        (True, {"heartbeat": 15}, True),
        (True, {"ready": False}, True),
    ],
    ids=str,
)
def test_a_lapsed_lease_is_a_loss_only_if_the_node_is_silent_and_the_job_stands(
    stalled, node, lost
):
    world = World().start()
    world.lapse(1)
    world.report(0, stalled=stalled)
    assert world.settle().suspect_nodes == {"node-1"}
    age = node.get("heartbeat")
    world.change_node(1, **node | {"heartbeat": age and world.now - age})
    world.settle()
    assert world.attempt.stage == ("ending" if lost else "running")


def test_an_unreachable_store_says_nothing_about_workers():
    world = World().start()
    node_dies(world)
    world.report(0, stalled=True)
    world.connected = False
    assert world.settle(3600).actions == []
    assert (world.status.phase, world.condition("StoreReachable").status) == ("Running", "False")


def test_survivors_restart_in_place_and_wait_for_the_replacement():
    world = World(placementTimeout="2h").start()
    first, survivor, lost = world.attempt, world.pod(0), world.pod(1)
    node_dies(world)
    world.fail(0)
    world.settle(3600)
    assert (world.attempt.stage, world.counts) == ("ended", (1, 1, 0))
    assert keys.TOKEN not in world.records.raw
    (replacement,) = world.created[2:]
    assert (replacement.worker, replacement.excluded_nodes) == (1, {"node-1"})
    assert replacement.name != lost.name
    second = world.start().attempt
    assert (second.number, second.members[0]) == (2, survivor.uid)
    assert second.token != first.token
    assert second.master_port != first.master_port


def test_a_sigterm_that_never_reached_the_store_is_no_failure():
    world = World(maxFailures=0).start()
    world.terminate(1, disrupted=False, exit_code=143)
    world.answer()
    assert (world.end.cause, world.counts) == ("WorkerLost", (1, 1, 0))


@pytest.mark.parametrize("exits", [(), (Exit(1, -9, 0.0, ordered=True),)], ids=["none", "killed"])
def test_ranks_that_were_stopped_on_an_order_that_the_store_has_lost_do_not_hang(exits):
    world = World(maxFailures=0).start()
    world.report(1, {"running": False, "exits": exits})
    world.settle()
    assert not world.status.history
    world.put(keys.WATCHDOG_STATE, WatchdogState(world.attempt.token, hang=Hang("step", 60.0)))
    world.answer()
    assert (world.end.cause, world.start().counts) == ("StoreReset", (2, 0, 0))
