"""Tests which pods the `Peers` record lists, and when it is written."""

from dataclasses import replace

import pytest

from laststep_operator.api.status import AttemptEnd
from laststep_operator.plan.objects import Notice, Termination
from laststep_operator.plan.snapshot import moment
from laststep_store.schema import keys
from laststep_store.schema.records import Listener, Peer
from tests.operator.plan.world import KEY, World, spec

SECRET = "0123456789abcdef"


class ListeningWorld(World):
    def bring_up(self, pod, **launcher):
        super().bring_up(pod, **launcher)
        report = replace(self.records.reports[pod.uid], listener=Listener(4000, SECRET))
        self.put(keys.REPORTS + pod.uid, report)

    @property
    def listed(self):
        return [(peer.worker, peer.leaving) for peer in self.records.peers.pods]


def test_the_record_is_first_written_with_the_attempts_start_and_then_rests():
    world = ListeningWorld()
    world.settle()
    world.get_ready(without=[1])
    world.settle()
    assert keys.PEERS not in world.records.raw
    world.get_ready()
    world.nodes["node-1"] = replace(world.nodes["node-1"], zone="b")
    result = world.plan()
    assert [write.key for write in result.relays[0].writes] == [KEY.prefix + keys.PEERS]
    world.settle()
    pod = world.train().pod(1)
    assert world.records.peers.pods[1] == Peer(pod.uid, 1, pod.node, pod.ip, 4000, SECRET, "b")
    assert world.settle(600).relays == []
    assert SECRET not in f"{world.status} {world.events}"


def test_a_notice_is_published_with_its_save_request_and_the_replacement_is_listed():
    world = ListeningWorld().start()
    world.change_node(0, notices=(Notice("taint", lead_seconds=120),))
    (relay,) = world.plan().relays
    written = {write.key.removeprefix(KEY.prefix) for write in relay.writes}
    assert written == {keys.PEERS, keys.REQUESTS + "notice"}
    world.settle()
    world.bring_up(world.replacements[0], warming=True)
    world.settle()
    assert world.listed == [(0, True), (0, False), (1, False)]


@pytest.mark.parametrize(
    "happen",
    [
        lambda world: world.change(world.pod(1), deleting=True),
        lambda world: world.change(world.pod(1), termination=Termination(False, 1)),
        lambda world: world.report(1, {"terminating": True}),
    ],
    ids=["deleted", "trainer ended", "SIGTERM"],
)
def test_a_pod_that_goes_is_listed_as_leaving_for_as_long_as_its_sidecar_lives(happen):
    world = ListeningWorld().start()
    happen(world)
    world.fail(0)
    assert world.listed == [(0, False), (1, True)]
    world.lapse(1)
    world.settle()
    assert (world.status.phase, world.listed) == ("Restarting", [(0, False)])


@pytest.mark.parametrize(
    "listener",
    [None, Listener(0, SECRET), Listener(65536, SECRET), Listener(1, ""), Listener(1, "k" * 129)],
)
def test_a_pod_without_a_valid_listener_is_left_out(listener):
    world = ListeningWorld().start()
    world.report(0, listener=listener)
    world.settle()
    assert world.listed == [(1, False)]


@pytest.mark.parametrize("changes", [{"checkpoint": None}, {"checkpoint.peerCopies": "Never"}])
def test_a_job_that_copies_nothing_lists_its_pods_only_for_probes(changes):
    world = ListeningWorld(**changes).start()
    assert (len(world.listed), world.records.peers.probes_only) == (2, True)


def test_copying_outlasts_a_change_to_never_until_the_attempt_ends():
    world = ListeningWorld().start()
    world.spec = spec(**{"checkpoint.peerCopies": "Never"})
    world.settle()
    assert not world.records.peers.probes_only
    world.fail()
    assert world.start().records.peers.probes_only


def test_a_finished_job_loses_the_record():
    world = ListeningWorld().start()
    world.complete()
    for worker in 0, 1:
        world.terminate(worker, False, exit_code=0)
    world.settle()
    assert keys.PEERS not in world.records.raw


@pytest.mark.parametrize(("copies", "expected"), [((), "always"), (None, "auto")])
def test_always_holds_only_if_no_member_is_of_an_earlier_release(copies, expected):
    world = World(checkpoint={"path": "s3://runs/a", "peerCopies": "Always"})
    world.settle()
    world.get_ready()
    for uid, report in list(world.records.reports.items()):
        world.put(keys.REPORTS + uid, replace(report, copies=copies))
    world.settle()
    assert world.records.attempt.policy.peer_copies == expected


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ("Preempted", False),
        ("Preempted OOMKilled", True),
        ("OOMKilled Preempted", False),
        ("OOMKilled Preempted OOMKilled Preempted", True),
        ("OOMKilled OOMKilled SpecChanged", False),
    ],
)
def test_the_memory_tier_stays_empty_after_the_trainer_ran_out_of_memory(ends, expected):
    history = [
        AttemptEnd(
            attempt=number,
            cause="RankFailed" if end == "OOMKilled" else end,
            signal=end if end == "OOMKilled" else None,
            message="",
            time=moment(0),
        )
        for number, end in enumerate(ends.split(), 1)
    ]
    world = World()
    world.status = world.status.model_copy(update={"history": history})
    assert (world.start().records.attempt.policy.peer_copies == "never") == expected


@pytest.mark.parametrize(("steps_lost", "expected"), [(0, True), (1, False)])
def test_a_failure_before_any_new_step_makes_the_ranks_name_their_files(steps_lost, expected):
    end = AttemptEnd(
        attempt=1, cause="RankFailed", message="", time=moment(0), steps_lost=steps_lost
    )
    world = World()
    world.status = world.status.model_copy(update={"history": [end]})
    assert world.start().records.attempt.policy.load_may_have_failed == expected
