"""Tests the sync round protocol rule by rule, with real sidecars and ranks."""

import os
import signal

import pytest

from laststep_sidecar.coordinator.rounds import ROUND_SECONDS
from laststep_store.schema import keys
from tests.sidecar.rig import Raised, interrupted, results, store_is_down, until, untouched


def open_undecided_round(rig, reason="preemption"):
    """Opens a round that worker 1 has not seen, and returns worker 0's vote in it."""
    rig.pods[1].fall_behind()
    rig.request(reason, interrupts=reason == "preemption")
    return until(lambda: rig.report(0).vote)


def test_one_round_opens_for_all_pending_requests(etcd_rig):
    rig = etcd_rig
    rig.start()
    rig.pods[0].kill_sidecar()
    rig.request("hint")
    rig.request("manual")
    rig.pods[0].start_sidecar()
    assert rig.decision().reason == "manual"
    rig.all("train(5)")
    rig.tidied(1)
    rounds = rig.records.rounds
    assert (rounds.closed, rounds.open, len(rounds.answered)) == (1, False, 2)
    assert rig.commits == [(1, "manual")]


def test_a_rank_finishes_its_step_and_waits_at_its_fence_while_the_round_is_undecided(etcd_rig):
    rig = etcd_rig
    first, _ = rig.start()
    rig.all("train(3)")
    assert open_undecided_round(rig, "hint").fence == 4
    training = first.begin("train(9)")
    until(lambda: rig.report(0).waiting)
    assert (first.step, first.saves) == (4, [])
    rig.pods[1].catch_up()
    assert results([training]) == [9]
    assert first.saves == [(4, "hint")]


def test_a_rank_does_not_wait_at_its_fence_once_the_round_is_decided(rig):
    first, second = rig.start()
    second.do("train(5)")
    rig.request("hint")
    assert rig.decision().step == 6
    until(lambda: rig.report(0).vote is None)
    rig.pods[0].kill_sidecar()
    assert first.do("train(9)") == 9
    assert first.saves == [(6, "hint")]


def test_the_highest_fence_is_decided_and_every_rank_saves_there(etcd_rig):
    rig = etcd_rig
    ranks = rig.start(ranks=2)
    for rank, step in zip(ranks, (3, 1, 2, 7), strict=True):
        rank.do(f"train({step})")
    rig.notice()
    assert rig.decision().step == 8
    assert interrupted(rig.begin("train(100)"))
    assert [rank.saves for rank in ranks] == [[(8, "preemption")]] * 4
    assert rig.commits == [(8, "preemption")]
    assert rig.restart(ranks=2) == [8] * 4


def test_deciding_and_aborting_are_one_swap_so_all_see_one_outcome(etcd_rig):
    """A coordinator's decision is delayed on its way, and lands after its successor's abort."""
    rig, delayed = etcd_rig, []

    async def delay_the_decision(operation, arguments, proceed):
        if operation == "transact" and b'"decisions"' in arguments[1][0].value:
            delayed.append(proceed)
            return False
        return await proceed()

    rig.start()
    rig.pods[0].tap = delay_the_decision
    rig.request("hint")
    until(lambda: delayed)
    rig.pods[0].kill_sidecar()
    rig.commit(rig.records.transaction().delete(keys.REQUESTS, prefix=True))
    rig.pods[0].start_sidecar()
    until(lambda: rig.records.rounds.aborts)
    assert rig.call(delayed[0]()) is False
    assert rig.all("train(5)") == [5, 5]
    assert [rank.saves for rank in rig.ranks] == [[], []]


def test_an_older_background_save_that_ends_in_mid_round_changes_nothing(etcd_rig):
    rig = etcd_rig
    first, second = rig.start(every_steps=5)
    for rank in rig.ranks:
        rank.next_save("in_background")
    first.do("train(6)")
    second.do("train(7)")
    open_undecided_round(rig)
    training = [first.begin("train(100)")]
    until(lambda: rig.report(0).waiting)
    for rank in rig.ranks:
        rank.aside("complete()")
    rig.settled(1)
    assert (rig.commits, rig.records.rounds.open) == ([(5, "periodic")], True)
    assert first.step == 7
    rig.pods[1].catch_up()
    assert rig.decision().step == 8
    assert interrupted([*training, second.begin("train(100)")])
    assert first.saves == second.saves == [(5, "periodic"), (8, "preemption")]
    assert rig.tallied() == {"periodic": 1, "preemption": 1}
    assert rig.restart() == [8, 8]
    assert sum(rig.records.rounds.latency.counts) == 1


def test_a_save_keeps_the_reason_that_it_began_with(rig):
    rig.start(every_steps=2)
    for rank in rig.ranks:
        rank.next_save("in_background")
    rig.all("train(2)")
    rig.notice()
    rig.decision()
    rig.all("complete()")
    rig.settled(1)
    assert rig.commits == [(2, "periodic")]


def test_between_rounds_training_needs_no_sidecar(rig):
    rig.start()
    for pod in rig.pods:
        pod.kill_sidecar()
    assert rig.all("train(10_000)") == [10_000] * 2


def test_a_rank_never_lifts_its_fence_on_a_local_timeout(rig):
    first, _ = rig.start()
    # Whatever timeout the rank might set itself runs out at once.
    first.run(
        "import time\n"
        "real_time, real_wait = time.monotonic, threading.Condition.wait\n"
        "time.monotonic = threading._time = lambda: real_time() * 1e6\n"
        "threading.Condition.wait = lambda self, timeout=None: real_wait(self, timeout and 0.001)"
    )
    open_undecided_round(rig)
    training = [first.begin("train(100)")]
    until(lambda: rig.report(0).waiting)
    rig.pods[0].kill_sidecar()
    rig.commit(rig.records.transaction().delete(keys.REPORTS + rig.pods[0].uid))
    rig.pods[0].start_sidecar()
    until(lambda: rig.report(0).waiting)
    assert first.step == 1
    rig.pods[1].catch_up()
    rig.decision()
    assert interrupted([*training, rig.ranks[1].begin("train(100)")])
    assert rig.commits == [(1, "preemption")]


def test_the_lock_is_never_held_while_saving_or_waiting(rig):
    saving, waiting = rig.start(every_steps=1)
    saving.run("go = threading.Event()")
    saving.next_save("lambda checkpoint: go.wait() and write(checkpoint)")
    waiting.next_save("in_background")
    training = rig.begin("train(100)")
    until(lambda: saving.saves and waiting.step == 2)
    rig.notice()
    assert rig.decision().step == 3
    saving.aside("go.set()")
    waiting.aside("complete()")
    assert interrupted(training)
    assert rig.commits[-1] == (3, "preemption")


def test_a_rank_answers_a_round_once_and_repeats_that_to_a_restarted_sidecar(rig):
    first, _ = rig.start()
    first.do("train(3)")
    vote = open_undecided_round(rig)
    first.begin("train(100)")
    until(lambda: rig.report(0).waiting)
    rig.pods[0].kill_sidecar()
    rig.commit(rig.records.transaction().delete(keys.REPORTS + rig.pods[0].uid))
    rig.pods[0].start_sidecar()
    assert until(lambda: rig.report(0).vote) == vote
    rig.pods[1].catch_up()
    assert rig.decision().step == 4


def test_decisions_are_kept_and_replayed_to_a_restarted_sidecar(rig):
    first, second = rig.start()
    rig.request("hint")
    rig.decision()
    first.do("train(4)")
    rig.request("manual")
    rig.decision(2)
    rig.pods[1].kill_sidecar()
    rig.pods[1].start_sidecar()
    assert rig.all("train(9)") == [9, 9]
    assert first.saves == second.saves == [(1, "hint"), (5, "manual")]


def test_a_decision_made_while_a_sidecar_is_down_reaches_its_ranks(rig):
    first, second = rig.start()
    first.do("train(4)")
    rig.request("hint")
    rig.decision()
    first.process.send_signal(signal.SIGSTOP)
    # The signal takes effect later, and until then the rank could vote and end the round.
    os.waitpid(first.process.pid, os.WUNTRACED)
    rig.request("manual")
    until(lambda: (vote := rig.report(1).vote) and vote.round == 2)
    rig.pods[1].kill_sidecar()
    first.process.send_signal(signal.SIGCONT)
    assert rig.decision(2).step == 5
    training = rig.begin("train(9)")
    rig.pods[1].start_sidecar()
    assert results(training) == [9, 9]
    assert first.saves == second.saves == [(5, "manual")]


def test_a_rank_keeps_every_decided_step_not_just_the_latest(rig):
    ahead, behind = rig.start()
    for round, step in enumerate((2, 5, 8), 1):
        ahead.do(f"train({step})")
        rig.request("hint")
        assert rig.decision(round).step == step + 1
    rig.all("train(10)")
    assert ahead.saves == behind.saves == [(3, "hint"), (6, "hint"), (9, "hint")]
    rig.settled(3)
    assert rig.commits == ahead.saves


def test_reasons_on_one_step_merge_into_one_save(rig):
    rig.start(every_steps=4)
    rig.all("train(3)")
    rig.request("hint")
    rig.decision(1)
    rig.notice()
    rig.decision(2)
    assert interrupted(rig.begin("loop(10, {3: job.save})"))
    assert [rank.saves for rank in rig.ranks] == [[(4, "preemption")]] * 2
    assert rig.tallied() == {"preemption": 1}


def test_a_decision_beyond_the_end_of_the_loop_is_void(rig):
    first, second = rig.start()
    ending = first.begin("loop(3)")
    until(lambda: first.saves)
    rig.notice()
    assert rig.decision().step == 4
    assert results([ending, second.begin("loop(3)")]) == [[0, 1, 2]] * 2
    assert rig.commits == [(3, "final")]


def test_no_rank_leaves_the_loop_until_every_rank_has_made_the_final_save(etcd_rig):
    rig = etcd_rig
    _, second = rig.start()
    second.next_save("in_background")
    endings = rig.begin("loop(3)")
    until(lambda: rig.report(0).results and second.saves)
    assert not endings[0].done()
    second.aside("complete()")
    results(endings[:1])
    assert rig.steps_on_disk("laststep.committed") == [3]


def test_a_stop_is_never_lost_to_a_preemption_decided_just_before_it(rig):
    _, second = rig.start()
    rig.all("train(4)")
    rig.notice()
    assert rig.decision().step == 5
    second.do("job.stop('converged')")
    assert interrupted(rig.begin("train(100)"))
    assert rig.restart() == [5, 5]
    assert rig.all("loop(100)") == [[5]] * 2
    assert rig.commits[-1] == (6, "stop")


def test_a_rank_whose_last_save_still_runs_waits_and_never_skips(rig):
    slow, quick = rig.start(every_steps=2)
    slow.next_save("in_background")
    quick.do("train(5)")
    training = slow.begin("train(5)")
    until(lambda: rig.report(0).step == 4 and rig.report(0).activities == ("save",))
    assert slow.saves == [(2, "periodic")]
    slow.aside("complete()")
    results([training])
    rig.settled(2)
    assert rig.commits == [(2, "periodic"), (4, "periodic")]


def test_every_steps_and_job_save_need_no_round_and_each_has_a_uuid_of_its_own(rig):
    rig.start(every_steps=2, keep=9)
    rig.all("(train(2), job.save(), job.save())")
    rig.settled(3)
    assert rig.records.rounds.closed == 0
    assert rig.all("state.last.uuid") == [rig.records.history()[0].uuid] * 2
    rig.restart(keep=9)
    rig.all("job.save()")
    rig.settled(1)
    assert [step for step, _ in rig.commits] == [2] * 4
    assert len({commit.uuid for commit in rig.records.history()}) == 4


def test_results_queue_while_the_store_is_down(etcd_rig, etcd):
    rig = etcd_rig
    rig.start(every_steps=1, keep=20)
    etcd.kill()
    try:
        assert rig.all("train(10)") == [10, 10]
        assert rig.steps_on_disk("laststep.committed") == []
    finally:
        etcd.start()
    rig.settled(10)
    assert rig.commits == [(step, "periodic") for step in range(1, 11)]
    assert rig.tallied() == {"periodic": 10}


def test_only_an_urgent_round_opens_while_a_lease_has_lapsed(rig):
    rig.start(every_steps=1)
    rig.commit(rig.records.transaction().delete(keys.ALIVE + rig.pods[1].uid))
    rig.request("hint")
    rig.all("train(1)")
    rig.tidied(1)  # so the coordinator has long seen the request
    assert (rig.records.rounds.open, rig.records.rounds.closed) == (False, 0)
    rig.notice()
    assert rig.decision().step == 2


def test_an_aborted_round_lifts_the_fences_keeps_its_requests_and_backs_off(rig):
    first, second = rig.start()
    open_undecided_round(rig, "hint")
    training = first.begin("train(5)")
    until(lambda: rig.report(0).waiting)
    now = rig.clock.monotonic()
    rig.clock.monotonic = lambda: now + rig.clock.ahead
    rig.skip(ROUND_SECONDS + 1)
    assert results([training]) == [5]
    rig.pods[1].catch_up()
    until(lambda: rig.report(0).step == 5)
    rounds = rig.records.rounds
    assert (rounds.open, rounds.closed, rounds.aborts, rounds.decisions) == (False, 1, 1, ())
    rig.skip(2)
    assert rig.decision(2).step == 6
    rig.all("train(7)")
    assert first.saves == second.saves == [(6, "hint")]


def test_after_an_interruptions_save_no_rank_exits_before_the_commit(rig):
    first, second = rig.start()
    rig.notice()
    rig.decision()
    until(lambda: rig.report(1).vote is None)
    rig.pods[1].tap = store_is_down
    training = rig.begin("train(100)")
    until(lambda: rig.report(0).results and second.saves)
    assert first.aside("state.last.blocking")
    assert not any(future.done() for future in training)
    rig.pods[1].tap = untouched
    assert interrupted(training[:1])
    assert rig.steps_on_disk("laststep.committed") == [1]


def test_a_notice_before_the_first_step_has_nothing_to_save(rig):
    first, second = rig.launch()
    joining = first.begin("join()")
    until(lambda: rig.report(0).joined)
    rig.notice()
    assert interrupted([joining])
    assert interrupted([second.begin("join()")])
    assert rig.steps_on_disk() == []
    assert rig.restart() == [0, 0]


@pytest.mark.parametrize("layout", [{"workers": 2}, {"workers": 1, "ranks": 2}], ids=str)
@pytest.mark.parametrize("longer", ["loop(7)", "train(7)"])
def test_ranks_that_end_at_different_counts_fail_the_job_with_the_counts(rig, layout, longer):
    first, second = rig.start(**layout)
    second.begin(longer)
    until(lambda: second.step == 7)
    first.begin("loop(5)")
    fatal = rig.fatal()
    assert "step 5" in fatal
    assert "step 7" in fatal
    assert rig.commits == []


def test_a_rank_joins_once_per_attempt(rig):
    first, _ = rig.start()
    for again in (first, rig.spawn(0, rig.pods[0])):
        with pytest.raises(Raised, match="UsageError: rank 0 has already joined"):
            again.do("laststep.join(state)")
    assert rig.all("loop(2)") == [[0, 1]] * 2


def test_a_forked_loader_worker_never_uses_its_parents_connection(rig):
    first, _ = rig.start()
    first.run("""
import contextlib
def in_fork():
    source, sink = os.pipe()
    if os.fork() == 0:
        seen = []
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                    seen += ["socket"] * (int(descriptor) > 2)
        for call in (job.advance, job.save, job.stop, job.finish):
            try:
                call()
            except laststep.UsageError:
                seen.append("refused")
        os.write(sink, json.dumps(seen).encode())
        os._exit(0)
    os.wait()
    return json.loads(os.read(source, 1000))
""")
    rig.all("train(3)")
    assert first.do("in_fork()") == ["refused"] * 4
    rig.notice()
    assert rig.decision().step == 4
    assert interrupted(rig.begin("train(100)"))


def test_only_the_coordinator_reads_what_every_worker_writes(rig):
    def keys_heard(pod):
        (prefix,) = pod.watched
        return len(rig.call(rig.store.read(prefix)))

    heard = {}
    for workers in (2, 5):
        rig.start(workers=workers)
        heard[workers] = [keys_heard(pod) for pod in rig.pods]
        rig.kill()
    assert len({*heard[2][1:], *heard[5][1:]}) == 1
    assert heard[5][0] > heard[2][0]


def test_a_timed_save_comes_when_its_interval_has_passed(rig):
    rig.start(every_seconds=600)
    rig.all("train(3)")
    until(lambda: rig.report(0).step == 3)
    assert rig.records.rounds.closed == 0
    rig.skip(601)
    assert rig.decision().step == 4
    rig.all("train(9)")
    rig.tidied(1)
    assert (rig.commits, rig.records.rounds.closed) == ([(4, "periodic")], 1)


def test_a_hint_that_stays_is_worth_one_save_in_all_attempts(rig):
    rig.start()
    rig.request("hint")
    rig.decision()
    rig.all("train(3)")
    rig.settled(1)
    rig.restart()
    rig.all("(train(5), job.save())")
    rig.tidied(1)
    assert rig.commits == [(1, "hint"), (5, "manual")]
    assert rig.records.rounds.closed == 0


@pytest.mark.parametrize("lateness", [0, 2, 50])
def test_all_ranks_save_at_one_step_when_a_worker_sees_the_preemption_late(etcd_rig, lateness):
    rig = etcd_rig
    first, second = rig.start()
    rig.all("train(10)")
    rig.pods[1].fall_behind()
    rig.pods[1].set_launcher(terminating=True)
    until(lambda: rig.report(0).vote)
    training = first.begin("train(1000)")
    second.do(f"train({10 + lateness})")
    rig.pods[1].catch_up()
    rig.decision()
    assert interrupted([training, second.begin("train(1000)")])
    assert first.saves == second.saves == rig.commits == [(11 + lateness, "preemption")]
