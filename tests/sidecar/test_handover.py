"""Tests the coordinator's side of a handover, and of a job that goes on without some workers."""

import dataclasses

from laststep_common.protocol.messages import Vote
from laststep_sidecar.coordinator.rounds import OPERATOR_PATIENCE_SECONDS, RoundInputs, next_rounds
from laststep_store.schema import keys
from laststep_store.schema.records import Attempt, Report, Request, Rounds
from tests.sidecar.rig import interrupted, until


def put(rig, slot="notice", reason="preemption", **fields):
    request = Request(slot, reason, rig.attempt.token, **fields)
    rig.commit(rig.records.transaction().put(keys.REQUESTS + slot, request))


def test_the_job_saves_at_once_and_switches_in_time_though_the_operator_has_gone(rig):
    rig.start(handover=True)
    put(rig, switch_at=rig.clock.time() + 1000, terminating=(rig.pods[1].uid,))
    assert not rig.decision().interrupts
    rig.pods[1].set_launcher(terminating=True)
    assert rig.all("train(5)") == [5, 5]
    rig.settled(1)
    rig.skip(1000)
    assert rig.decision(2).interrupts
    assert interrupted(rig.begin("train(100)"))
    assert rig.commits == [(1, "preemption"), (6, "preemption")]


def test_a_sigterm_that_no_operator_answers_ends_the_attempt(rig):
    rig.start(handover=True)
    put(rig, switch_at=rig.clock.time() + 1000)
    rig.decision()
    rig.pods[1].set_launcher(terminating=True)
    assert rig.decision(2).reason == "preemption"
    rig.skip(OPERATOR_PATIENCE_SECONDS)
    until(lambda: rig.records.rounds.interruption)
    assert interrupted(rig.begin("train(100)"))
    assert rig.commits == [(1, "preemption")]


def test_a_request_of_an_earlier_attempt_does_nothing(rig):
    rig.start()
    put(rig, switch_at=0.0)
    rig.restart()
    rig.request("hint")
    assert (rig.decision().reason, rig.decision().interrupts) == ("hint", False)


def test_the_deadline_of_an_earlier_attempt_does_not_hold_a_notices_save_back(rig):
    rig.start()
    put(rig, "old", "hint", deadline=1.0)
    rig.decision()
    rig.restart()
    put(rig, deadline=rig.clock.time() + 1000, interrupts=True)
    assert (rig.decision().reason, rig.decision().supersedes) == ("preemption", True)


def test_a_stop_from_outside_ends_the_loop(rig):
    rig.start()
    put(rig, "stop", "stop", stop="enough")
    assert (rig.decision().stop, rig.decision().interrupts) == ("enough", False)
    assert rig.all("train(100)") == [1, 1]
    assert rig.commits == [(1, "stop")]


def test_the_worker_that_moves_up_coordinates_and_knows_the_history(etcd_rig):
    rig = etcd_rig
    rig.start(workers=3, every_steps=2, keep=2)
    rig.all("train(4)")
    rig.tidied(2)
    for rank in rig.ranks:
        rank.kill()
    rest = rig.pods[1:]
    members = tuple(pod.uid for pod in rest)
    changes = {"number": 2, "token": "smaller", "members": members, "workers": (1, 2)}
    rig.attempt = attempt = dataclasses.replace(rig.attempt, must_resume=True, **changes)
    rig.commit(rig.records.transaction().put(keys.ATTEMPT, attempt).put(keys.TOKEN, b"smaller"))
    for pod in rest:
        pod.set_launcher(token=attempt.token)
    until(lambda: all(report.token for report in rig.records.member_reports()))
    rig.ranks = [rig.spawn(rank, pod) for rank, pod in enumerate(rest)]

    rig.all("join()")
    assert rig.all("job.step") == [4, 4]
    rig.all("train(6)")
    rig.tidied(1)
    assert rig.commits == [(4, "periodic"), (6, "periodic")]


def test_a_cordon_waits_a_moment_and_shares_the_save_of_the_eviction_that_follows():
    attempt = Attempt("job", 1, "token", "running", members=("pod",))
    hint, notice = Request("h", "hint", since=100.0), Request("n", "preemption", switch_at=200.0)
    voted = [Report(vote=Vote(1, 5))]

    def after(rounds, time, *requests):
        return next_rounds(rounds, RoundInputs(attempt, None, voted, requests, True, 0, 0, time))

    calm = Rounds("token", gate="open")
    opens = [after(calm, time, hint).open for time in (50.0, 100.5, 101.0)]
    assert opens == [True, False, True]  # a clock that is behind delays nothing
    decided = after(after(calm, 100.5, hint, notice), 100.6, hint, notice)
    assert [decision.reason for decision in decided.decisions] == ["preemption"]
    assert after(decided, 102.0, hint, notice) is decided
