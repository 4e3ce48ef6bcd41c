"""Tests what the operator makes of the sidecars' reports that a pod does not answer probes."""

from dataclasses import replace

import pytest

from laststep_store.schema import keys
from tests.operator.plan.test_gangs import KUEUE
from tests.operator.plan.test_peers import ListeningWorld


class ProbingWorld(ListeningWorld):
    def hear_nothing(self, witnesses, *workers, stalled=True):
        """Has the `witnesses` report that `workers` are silent, and plans."""
        silent = tuple(self.pod(worker).uid for worker in workers)
        for witness in witnesses:
            self.report(witness, silent_peers=silent, stalled=stalled)
        return self.settle()

    def bring_up_others(self, **launcher):
        for pod in [*self.replacements, *self.spares]:
            self.bring_up(pod, **launcher)
        self.settle()

    def stop_ranks(self, *workers):
        for worker in workers:
            self.exit(worker, -9, ordered=True)
            self.report(worker, ending=True)
        self.settle()


@pytest.mark.parametrize(("workers", "witnesses"), [(2, [1]), (3, [1, 2]), (8, [3, 5])])
def test_a_lost_member_is_replaced_with_no_wait_for_any_lease(workers, witnesses):
    world = ProbingWorld(workers=workers, maxFailures=0).start()
    lost, start = world.pod(0), world.now
    world.hear_nothing(witnesses, 0)
    (replacement,) = world.replacements
    assert (replacement.worker, world.created[-1].avoid_nodes) == (0, {lost.node})
    assert world.status.message == f"worker 0 on {lost.node} does not answer its peers"
    assert "WorkerUnreachable" in [event.reason for event in world.events.values()]
    assert lost.uid not in world.records.peers.by_uid

    world.bring_up_others(warming=True)
    assert world.attempt.stage == "running"
    world.bring_up_others()
    assert world.attempt.stage == "ending"
    world.stop_ranks(*range(1, workers))
    assert (world.end.cause, world.end.worker) == ("WorkerLost", 0)
    world.settle()
    assert (world.pod(0).uid, world.counts, world.now) == (replacement.uid, (2, 1, 0), start)
    assert lost.uid in world.records.alive
    assert world.records.peers.unreachable == (lost.uid,)


@pytest.mark.parametrize("gang", [None, KUEUE])
def test_a_ready_spare_takes_over_at_once(gang):
    world = ProbingWorld(workers=3, spares=1, gang=gang).start()
    world.bring_up_others()
    (spare,), start = world.spares, world.now
    world.hear_nothing([0, 1], 2)
    world.stop_ranks(0, 1)
    world.settle()
    assert (world.pod(2).uid, world.counts, world.now) == (spare.uid, (2, 1, 0), start)


def test_a_gang_without_a_spare_waits_for_the_leases():
    world = ProbingWorld(workers=3, gang=KUEUE).start()
    world.hear_nothing([0, 1], 2)
    assert (world.attempt.stage, len(world.created)) == ("running", 3)


def test_nothing_restarts_if_the_member_answers_before_its_replacement_is_ready():
    world = ProbingWorld().start()
    world.hear_nothing([0], 1)
    world.lapse(1)
    world.settle(10)
    assert len(world.replacements) == 1
    world.store[world.records.prefix + keys.ALIVE + world.pod(1).uid] = b"1"
    world.hear_nothing([0])
    assert (world.attempt.stage, world.replacements, len(world.listed)) == ("running", [], 2)


def test_ranks_that_advance_are_left_alone():
    world = ProbingWorld().start()
    world.hear_nothing([0], 1, stalled=False)
    world.bring_up_others()
    world.settle(600)
    assert world.attempt.stage == "running"
    world.hear_nothing([0], 1)
    assert world.attempt.stage == "ending"


def test_a_script_that_has_not_joined_is_left_alone_until_the_lease_expires_too():
    world = ProbingWorld().start(joined=False)
    world.hear_nothing([0], 1)
    world.bring_up_others()
    assert world.attempt.stage == "running"
    world.lapse(1)
    world.settle()
    assert world.attempt.stage == "ending"


def test_a_survivors_crash_counts_as_the_loss_once_the_probes_have_shown_it():
    world = ProbingWorld(maxFailures=0).start()
    world.exit(0, 1)
    world.settle()
    world.report(0, ending=True)
    world.hear_nothing([0], 1)
    assert (world.end.cause, world.end.worker, world.status.failures) == ("WorkerLost", 1, 0)


@pytest.mark.parametrize(
    ("workers", "reports"),
    [
        pytest.param(3, {0: [1]}, id="one witness of two"),
        pytest.param(8, {0: [1, 2, 3]}, id="the witness is cut off"),
        pytest.param(2, {0: [1], 1: [0]}, id="two accuse each other"),
        pytest.param(4, {0: [2, 3], 1: [2, 3], 2: [0, 1], 3: [0, 1]}, id="two halves"),
        pytest.param(16, {0: range(2, 7), 1: range(2, 7)}, id="five nodes"),
    ],
)
def test_doubtful_reports_change_nothing(workers, reports):
    world = ProbingWorld(workers=workers).start()
    for witness, silent in reports.items():
        world.report(witness, silent_peers=tuple(world.pod(w).uid for w in silent), stalled=True)
    world.settle()
    assert (world.attempt.stage, world.replacements, len(world.listed)) == ("running", [], workers)


def test_a_suspicion_is_dropped_when_the_suspect_accuses_its_only_witness():
    world = ProbingWorld().start()
    world.hear_nothing([0], 1)
    world.hear_nothing([1], 0)
    assert (world.attempt.stage, world.replacements, len(world.listed)) == ("running", [], 2)


def test_two_witnesses_outweigh_a_member_that_still_reaches_the_store():
    world = ProbingWorld(workers=3).start()
    world.hear_nothing([2], 0, 1)
    world.hear_nothing([0, 1], 2)
    assert [pod.worker for pod in world.replacements] == [2]


def test_witnesses_on_one_node_count_once_and_one_without_a_lease_not_at_all():
    world = ProbingWorld(workers=5).start()
    world.change(world.pod(1), node=world.pod(0).node)
    world.lapse(2)
    world.hear_nothing([0, 1, 2], 4)
    assert not world.replacements


def test_two_lost_members_need_two_replacements():
    world = ProbingWorld(workers=4).start()
    world.hear_nothing([0, 1], 2, 3)
    world.bring_up(world.replacements[0])
    world.settle()
    assert world.attempt.stage == "running"
    world.bring_up_others()
    assert world.attempt.stage == "ending"


def test_an_unreachable_replacement_is_not_counted_on():
    world = ProbingWorld().start()
    world.hear_nothing([0], 1, stalled=False)
    world.bring_up_others()
    report = world.records.reports[world.pod(0).uid]
    silent = (*report.silent_peers, world.replacements[0].uid)
    world.put(keys.REPORTS + world.pod(0).uid, replace(report, silent_peers=silent, stalled=True))
    world.settle()
    assert world.attempt.stage == "running"


def test_an_elastic_job_goes_on_smaller_once_its_resize_delay_is_over():
    world = ProbingWorld(workers=3, minWorkers=2, resizeDelay="5s").start()
    assert world.hear_nothing([0, 1], 2).requeue_after_seconds == 1
    world.settle(4)
    assert world.attempt.stage == "running"
    world.settle(1)
    world.stop_ranks(0, 1)
    world.settle()
    assert (world.status.attempts, len(world.attempt.members)) == (2, 2)
