"""Which rank and which node an attempt's end blames, and what that costs the job."""

import signal

import pytest

from laststep_common.protocol.messages import LoggedError
from laststep_operator.plan.attempt.failure_policy import MAX_FREE_NODE_FAULTS
from laststep_store.schema import keys
from laststep_store.schema.records import Hang, Stall, StallReport, WatchdogState
from tests.operator.plan.world import World

ABORT = -signal.SIGABRT
ECC = LoggedError("hardware", "CUDA error: uncorrectable ECC error encountered")
ASSERT = LoggedError("cuda", "CUDA error: device-side assert triggered")
REMOTE = LoggedError("peer", "NCCL error: remote process exited or there was a network error")


def nodes(world):
    return [world.pod(worker).node for worker in range(len(world.attempt.members))]


@pytest.mark.parametrize(("code", "ordered"), [(ABORT, False), (1, False), (-9, True)])
def test_a_hardware_error_is_blamed_although_a_peer_exited_first(code, ordered):
    world = World(maxFailures=0, exitCodes={"fatal": [1]}).start()
    world.exit(0, 1, ago=5, error=REMOTE)
    world.fail(1, code, error=ECC, ordered=ordered)
    end = world.end
    assert (end.cause, end.rank, end.faulty_nodes) == ("RankFailed", 1, ["node-1"])
    assert end.gpu_error == ECC.line
    assert end.message.endswith(ECC.line)
    assert world.events["faulty/1"].message == f"The job will avoid node-1: {ECC.line}"
    assert nodes(world.start()) == ["node-0", "node-2"]
    assert world.created[-1].avoid_nodes == {"node-1"}
    assert (world.status.failures, world.status.recent_failures) == (1, 0)


def test_an_error_that_the_script_may_have_caused_marks_a_node_only_when_it_recurs():
    world = World()
    for _ in range(2):
        assert nodes(world.start()) == ["node-0", "node-1"]
        world.exit(0, ABORT, ago=5, error=REMOTE)
        world.fail(1, ABORT, error=ASSERT)
        assert (world.end.rank, world.end.faulty_nodes) == (1, [])
    assert world.status.recent_failures == 2
    assert nodes(world.start()) == ["node-0", "node-2"]


def test_ranks_that_only_lost_a_peer_mark_no_node():
    world = World()
    for _ in range(3):
        world.start().fail(1, 1, error=REMOTE)
        assert (world.end.node, world.end.faulty_nodes) == (None, [])
    assert nodes(world.start()) == ["node-0", "node-1"]


def test_nvml_marks_a_node_and_takes_the_blame_only_from_ranks_that_lost_a_peer():
    for error, rank, counted in (REMOTE, 1, 0), (None, 0, 1):
        world = World().start()
        world.report(1, {"gpu_problem": "GPU-1 needs a reset"})
        world.fail(0, 1, error=error)
        assert (world.end.rank, world.end.faulty_nodes) == (rank, ["node-1"])
        assert world.status.recent_failures == counted
        assert nodes(world.start()) == ["node-0", "node-2"]


def test_a_job_runs_on_a_marked_node_if_it_has_no_other_and_then_counts_its_faults():
    world = World(maxFailures=1).start()
    for counted in (0, 1):
        world.fail(1, ABORT, error=ECC)
        assert world.status.recent_failures == counted
        world.settle(10)
        (new,) = (pod for pod in world.pods.values() if pod.node is None)
        assert not new.excluded_nodes
        world.change(new, node="node-1", ip="10.0.0.2")
        assert nodes(world.start()) == ["node-0", "node-1"]
    world.fail(1, ABORT, error=ECC)
    assert world.status.phase == "Failed"


@pytest.mark.parametrize("progresses", [False, True])
def test_faults_on_ever_new_nodes_end_a_job_that_makes_no_progress(progresses):
    world = World(maxFailures=0)
    for number in range(1, MAX_FREE_NODE_FAULTS + 2):
        world.start()
        if progresses:
            world.save(10 * number)
        world.fail(1, ABORT, error=ECC)
    assert (world.status.phase == "Failed") != progresses


def test_torchruns_ranks_are_told_apart_by_the_line_of_the_error():
    world = World(launch="PerWorker", ranksPerWorker=4).start()
    world.fail(1, ABORT, error=LoggedError("hardware", ECC.line, rank=6))
    assert (world.end.rank, world.end.worker) == (6, 1)


def test_a_late_rank_is_named_while_the_job_runs_on_and_when_it_is_ended():
    world = World().start()
    stall, token = Stall("rank 1 did not arrive", (1,)), world.attempt.token
    world.put(keys.WATCHDOG_STATE, WatchdogState(token, stall=stall))
    world.settle()
    why = "rank 1 did not arrive; rank 1 is in worker 1 on node-1"
    assert (world.attempt.stage, world.status.message) == ("running", f"stalled: {why}")
    (event,) = (each for each in world.events.values() if each.reason == "Stalled")
    assert event.message == f"No rank makes progress at step 10: {why}"

    world.put(keys.WATCHDOG_STATE, WatchdogState(token, hang=Hang("step", 600, stall)))
    world.report(0, dumped_flight_recorder=True)
    world.answer()
    end = world.end
    assert (end.cause, end.rank, end.node, end.faulty_nodes) == ("Hung", 1, "node-1", [])
    assert end.message.startswith(why)
    assert end.flight_recorder.startswith(f"{world.attempt.policy.path}/laststep.flight-recorder.")


@pytest.mark.parametrize(
    ("lapsed", "named", "stalled", "lost"),
    [(1, 1, 1, True), (1, 0, 1, False), (0, 1, 1, False), (1, 1, 0, False)],
)
def test_a_frozen_worker_is_lost_only_if_all_signs_agree(lapsed, named, stalled, lost):
    world = World(maxFailures=0).start()
    frozen = world.pod(1)
    if lapsed:
        world.lapse(1)
    world.report(0, stalled=bool(stalled), stall=StallReport(frozen_peers=(frozen.uid,) * named))
    world.settle(5)
    assert (world.attempt.stage == "ending") == lost
    if lost:
        world.answer()
        assert (world.end.cause, world.end.faulty_nodes) == ("WorkerLost", ["node-1"])
        assert nodes(world.start()) == ["node-0", "node-2"]


def test_a_frozen_trainer_container_is_lost_without_waiting_for_its_launcher():
    world = World(workers=1).start()
    world.report(0, stalled=True, stall=StallReport(is_launcher_frozen=True))
    world.settle(20)
    assert world.end.message == "worker 0 on node-0 is frozen: its processes have stopped running"
    assert nodes(world.start()) == ["node-1"]
