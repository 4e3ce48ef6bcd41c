"""How the sidecars explain a step that is overdue, and when they take that for a hang."""

import pickle
import socket
import sys
from dataclasses import replace

import pytest

from laststep_common.formats.naming import flight_recorder_name
from laststep_common.protocol.messages import LauncherStatus, Position, RankStatus
from laststep_sidecar.coordinator.watchdog import Watchdog
from laststep_sidecar.probes.frozen_peers import SILENT_POLLS, FrozenPeers
from laststep_sidecar.worker.flight_recorders import ORDER_FILE
from laststep_sidecar.worker.stall import FROZEN_LAUNCHER_SECONDS, StallEvidence
from laststep_store.schema import keys
from laststep_store.schema.records import (
    Attempt,
    Peer,
    Policy,
    Report,
    StallReport,
    WatchdogState,
)
from tests.sidecar.rig import until

BUSY = Position()
REDUCE = Position("nccl:all_reduce of size 8", "0/0", 7, entered={"0/0": 7, "0/1": 2})
OTHER = Position("nccl:barrier", "0/1", 3, entered={"0/0": 6, "0/1": 3})


def watch(*workers, step_seconds=0.1, activity="step", **policy):
    """Lets a watchdog look at workers that make no progress, until it finds a hang.

    Each worker is its one rank's `Position`, or a whole `StallReport`. The result is the second at
    which a stall was first published, that at which the hang was found, and the hang.
    """
    policy = Policy(longest_seconds={"step": 1}, **policy)
    attempt = Attempt("job", 1, "token", "running", tuple("abcd"[: len(workers)]), policy=policy)
    common = Report(joined=1, activities=(activity,), step_seconds=step_seconds)
    reports = [
        replace(
            common,
            has_flight_recorder=True,
            stall=StallReport((replace(each, rank=rank),)) if isinstance(each, Position) else each,
        )
        for rank, each in enumerate(workers)
    ]
    watchdog, state, named = Watchdog(), WatchdogState("token"), None
    for now in range(10_000):
        state = watchdog.look(state, attempt, reports, False, now)
        named = named or (state.stall and now)
        if state.hang:
            return named, now, state.hang
    raise AssertionError("no hang")


def test_a_late_rank_is_named_early_and_gets_its_whole_timeout():
    named, ended, hang = watch(BUSY, REDUCE, REDUCE)
    assert (named, ended, hang.stall.ranks) == (30, 603, (0,))
    assert hang.stall.message == (
        "rank 0 did not arrive at nccl:all_reduce of size 8 (collective 7 of process group 0), "
        "which holds up ranks 1, 2"
    )


def test_a_rank_that_cannot_even_report_is_named():
    assert watch(REDUCE, StallReport())[2].stall.ranks == (1,)


def test_long_steps_and_sections_are_no_news():
    assert watch(BUSY, REDUCE, step_seconds=60)[0] == 300
    named, _, hang = watch(BUSY, REDUCE, activity="section:eval")
    assert (named, hang.stall.ranks) == (None, (0,))


@pytest.mark.parametrize(
    "workers",
    [
        (REDUCE, REDUCE),  # a slow transfer
        (BUSY, BUSY),
        (REDUCE, OTHER),  # both may be asynchronous
        (replace(REDUCE, blocks=True), OTHER),
        (REDUCE, replace(REDUCE, collective="nccl:barrier"), BUSY),
        (Position("nccl:send 0->1"), Position("nccl:recv 1<-0")),
        # The second has done its part of a slow gather, and waits in the next collective.
        (replace(REDUCE, blocks=True), Position("barrier", "0/0", 8, True, {"0/0": 8})),
        (StallReport(blocked_ranks=(0,)), StallReport(blocked_ranks=(1,))),  # a file system is down
    ],
)
def test_ranks_that_may_yet_go_on_get_their_whole_timeout(workers):
    assert watch(*workers)[1] == 603


@pytest.mark.parametrize(
    ("workers", "seconds", "words"),
    [
        ((REDUCE, REDUCE, replace(REDUCE, collective="nccl:barrier")), 60, "do not match"),
        (tuple(replace(each, blocks=True) for each in (REDUCE, REDUCE, OTHER)), 60, "each other"),
        ((REDUCE, REDUCE, StallReport(stopped_ranks=(2,))), 30, "SIGSTOP"),
        ((REDUCE, REDUCE, StallReport(blocked_ranks=(2,))), 30, "state D"),
    ],
)
def test_evidence_ends_a_hang_early_unless_the_spec_has_a_timeout(workers, seconds, words):
    _, ended, hang = watch(*workers)
    assert (ended, hang.stall.ranks) == (seconds, (2,))
    assert words in hang.stall.message
    assert hang.stall.is_node_fault == (words == "state D")
    assert watch(*workers, timeouts={"step": 1000})[:2] == (30, 1003)
    assert watch(*workers, timeouts={"step": 5})[1] == 8


@pytest.mark.parametrize(
    ("beat", "gap", "is_frozen"),
    [(lambda _: 0, 1, True), (int, 1, False), (lambda _: None, 1, False), (lambda _: 0, 99, False)],
    ids=["frozen", "beating", "of an earlier release", "paused with the sidecar"],
)
def test_a_launcher_is_frozen_if_it_stops_beating_during_a_stall(beat, gap, is_frozen):
    evidence, ranks = StallEvidence(lambda _: None), {0: RankStatus(pid=7)}
    evidence.observe_stall(True, ranks)
    for now in range(0, int(FROZEN_LAUNCHER_SECONDS) + 100, gap):
        launcher = evidence.take_beat(LauncherStatus(1, beat=beat(now)))
        report = evidence.report(ranks, launcher, now)
    assert (report.is_launcher_frozen, launcher.beat) == (is_frozen, None)


def test_only_a_sidecar_that_accepts_and_never_answers_is_frozen(rig):
    rig.start(workers=1)
    live = until(lambda: rig.report(0).listener).port
    with socket.create_server(("127.0.0.1", 0)) as mute, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ports = {"frozen": mute.getsockname()[1], "crashed": closed.getsockname()[1], "live": live}
        peers = [Peer(uid, 0, "node", "127.0.0.1", port, "key") for uid, port in ports.items()]
        probes = FrozenPeers()
        assert [probes.poll(peers[:2]) for _ in range(SILENT_POLLS - 1)][-1] == ()
        until(lambda: probes.poll(peers[:2]) == ("frozen",))
        until(lambda: probes.poll(peers[2:]) == () and probes._probes[peers[2]]._stream is None)
        probes.poll(())


SET_UP = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", init_method="file://{}", rank={}, world_size=2)
other = dist.new_group()
"""


def start_on_gloo(rig, tmp_path):
    ranks, ready = rig.launch(), []
    for number, rank in enumerate(ranks):
        rank.run(f"import sys; sys.path += {sys.path!r}")  # the rig's ranks start without packages
        ready.append(rank.begin(SET_UP.format(tmp_path / "store", number), mode="exec"))
    for each in ready:
        each.result(300)
    rig.all("join()")
    for step in (1, 2, 3):
        rig.all(f"dist.barrier() or train({step})")
        until(lambda step=step: rig.report(0).step == rig.report(1).step == step)
    return ranks


def watchdog_finds(rig, condition):
    def found():
        rig.skip(1)
        return (state := rig.records.watchdog_state) and condition(state) and state

    until(lambda: all(rig.report(each).stall.positions for each in (0, 1)))
    return until(found)


@pytest.mark.slow
def test_gloo_ranks_name_a_late_rank_go_on_and_are_ended_for_a_mismatch(rig, tmp_path):
    first, second = start_on_gloo(rig, tmp_path)
    waiting = second.begin("dist.all_reduce(torch.ones(2, 4))")
    state = watchdog_finds(rig, lambda state: state.stall)
    assert state.hang is None
    assert state.stall.message == (
        "rank 0 did not arrive at gloo:all_reduce of size 8 (collective 4 of process group 0), "
        "which holds up rank 1"
    )
    first.do("dist.all_reduce(torch.ones(2, 4))")
    waiting.result(60)
    rig.all("train(4)")
    until(lambda: rig.report(0).step == rig.report(1).step == 4)
    until(lambda: rig.records.watchdog_state.stall is None)

    first.begin("dist.all_reduce(torch.ones(8))")
    second.begin("dist.broadcast(torch.ones(8), 0)")
    hang = watchdog_finds(rig, lambda state: state.hang).hang
    assert hang.stall.is_permanent
    assert "rank 1 began gloo:broadcast of size 8 (collective 5" in hang.stall.message

    old = [rig.path / flight_recorder_name(number, "old") for number in (7, 8, 9)]
    for folder in old:
        folder.mkdir()
    ending = replace(rig.attempt, stage="ending", dump_stacks=True)
    rig.commit(rig.records.transaction().put(keys.ATTEMPT, ending))
    until(lambda: all(rig.report(each).dumped_flight_recorder for each in (0, 1)))
    folder = rig.path / flight_recorder_name(ending.number, ending.token)
    last = pickle.loads((folder / "gloo_rank_1").read_bytes())["entries"][-1]
    assert (last["profiling_name"], last["frames"][0]["name"]) == ("gloo:broadcast", "broadcast")
    until(lambda: [each.exists() for each in (folder, *old)] == [True, False, True, True])


@pytest.mark.slow
def test_gloo_ranks_that_block_in_different_groups_are_ended(rig, tmp_path):
    first, second = start_on_gloo(rig, tmp_path)
    first.begin("dist.barrier()")
    second.begin("dist.barrier(other)")
    stall = watchdog_finds(rig, lambda state: state.hang).hang.stall
    assert stall.is_permanent
    assert stall.message.startswith("the ranks wait for each other: rank 0 began gloo:barrier")


RECORDER = """
import pickle, sys, types
dump = lambda *_: pickle.dumps({"entries": ["one"]})
c10d = types.SimpleNamespace(_dump_nccl_trace=dump)
sys.modules["torch._C"] = types.SimpleNamespace(_distributed_c10d=c10d)
"""


def test_a_recreated_job_deletes_the_flight_recorders_of_the_earlier_job_first(rig):
    eighth, ninth, recent = (flight_recorder_name(number, "old") for number in (8, 9, 2))
    for name in eighth, ninth, recent:
        (rig.path / name).mkdir(parents=True)
    (rig.path / ORDER_FILE).write_text(f"{eighth}\n{ninth}\n{recent}\n")
    for rank in rig.launch():
        rank.run(RECORDER)
    rig.all("join()")
    ending = replace(rig.attempt, stage="ending", dump_stacks=True)
    rig.commit(rig.records.transaction().put(keys.ATTEMPT, ending))
    until(lambda: not (rig.path / eighth).exists())
    current = flight_recorder_name(ending.number, ending.token)
    assert (rig.path / ORDER_FILE).read_text().split()[-3:] == [ninth, recent, current]
    assert (rig.path / recent).exists()


def test_a_flight_recorder_is_uploaded_to_a_bucket(rig, monkeypatch):
    monkeypatch.chdir(rig.path.parent)  # a relative path counts as a bucket's
    for rank in rig.launch(path=rig.path.name):
        rank.run(RECORDER)
    rig.all("join()")
    ending = replace(rig.attempt, stage="ending", dump_stacks=True)
    folder = flight_recorder_name(ending.number, ending.token)
    (rig.path / folder).mkdir()  # a bucket needs no folder, but this stand-in does
    rig.commit(rig.records.transaction().put(keys.ATTEMPT, ending))
    until(lambda: all((rig.path / folder / f"nccl_rank_{rank}").exists() for rank in (0, 1)))
    assert pickle.loads((rig.path / folder / "nccl_rank_1").read_bytes()) == {"entries": ["one"]}
    until(lambda: not any(list((pod.stage / folder).iterdir()) for pod in rig.pods))
