"""A save that fails gives up no step: the ranks keep them, and the save is made again."""

import errno

import pytest

from laststep_sidecar.coordinator.rounds import MAX_SAVE_BACKOFF_SECONDS, MAX_URGENT_BACKOFF_SECONDS
from laststep_sidecar.coordinator.schedule import RETRY_SECONDS
from tests.sidecar.rig import Raised, interrupted, results, until, untouched


def fail_once(rig, round, pause):
    """Fail the save of that round, and let the pause after it pass. Returns its step."""
    rig.ranks[1].next_save("on_full_disk")
    step = rig.decision(round).step
    assert rig.all(f"train({step + 2})") == [step + 2] * 2
    until(lambda: not rig.decision(round).saves)
    rig.skip(pause)
    return step


@pytest.mark.parametrize("reason", ["preemption", "suspend", "resize", "manual"])
def test_ranks_train_on_until_an_interruptions_save_is_committed(rig, reason):
    rig.start()
    rig.request(reason, interrupts=True)
    pause = MAX_URGENT_BACKOFF_SECONDS if reason == "preemption" else MAX_SAVE_BACKOFF_SECONDS
    for round in range(1, 11):
        fail_once(rig, round, pause)
    last = rig.decision(11)
    assert interrupted(rig.begin("train(99)"))
    assert rig.commits == [(last.step, reason)]
    assert rig.restart() == [last.step] * 2


def test_a_request_that_does_not_interrupt_is_served_again_until_it_has_a_commit(rig):
    rig.start()
    rig.request("preemption")
    fail_once(rig, 1, MAX_URGENT_BACKOFF_SECONDS)
    step = rig.decision(2).step
    rig.all("train(9)")
    rig.tidied(2)
    assert rig.commits == [(step, "preemption")]
    assert (rig.records.rounds.closed, rig.records.rounds.open) == (2, False)


def test_a_failed_timed_save_is_repeated_long_before_the_next_interval(rig):
    rig.start(every_seconds=6000)
    until(lambda: rig.records.rounds.gate == "open")
    rig.skip(6001)
    fail_once(rig, 1, 0)

    def has_decided_to_save():
        rig.skip(RETRY_SECONDS / 10)
        return [decision for decision in rig.records.rounds.decisions if decision.saves]

    (decision,) = until(has_decided_to_save)
    assert rig.clock.ahead < 9000
    rig.all(f"train({decision.step})")
    rig.settled(2)
    assert rig.commits == [(decision.step, "periodic")]


def test_a_stop_that_was_to_travel_in_a_failed_save_holds_at_its_step(rig):
    first, second = rig.start()
    second.next_save("on_full_disk")
    rig.notice()
    rig.decision()
    until(lambda: rig.report(0).vote is None)
    leaving = first.begin("loop(9, {0: job.stop})")
    assert second.do("train(1)") == 1
    assert rig.decision(2).step == 2
    assert interrupted([leaving, second.begin("train(9)")])
    rig.restart()
    assert rig.all("job.step, job.done") == [[2, True]] * 2


def test_the_final_save_is_repeated_until_it_is_committed(rig):
    _, second = rig.start()
    second.next_save("on_full_disk")
    assert rig.all("loop(2)") == [[0, 1]] * 2
    assert second.saves == [(2, "final")] * 2
    assert rig.commits == [(2, "final")]
    assert rig.restart() == [2, 2]
    assert rig.all("job.done") == [True, True]


def test_a_final_save_that_fails_by_a_fault_of_the_script_raises(rig):
    (rank,) = rig.start(workers=1)
    rank.next_save("lambda checkpoint: json.dumps(checkpoint)")
    with pytest.raises(Raised, match=r"SaveFailed: .*step 2.*rank 0: TypeError"):
        results(rig.begin("loop(2)"))


def test_a_whole_save_outlasts_an_outage_that_begins_at_its_commit(rig):
    refused = []

    async def volume_is_away(operation, arguments, proceed):
        if operation == "write":
            refused.append(arguments[0])
            raise OSError(errno.ESTALE, "Stale file handle")
        return await proceed()

    rig.start()
    rig.pods[0].tap = volume_is_away
    rig.notice()
    step = rig.decision().step
    leaving = rig.begin("train(9)")
    for tries in range(1, 5):
        until(lambda tries=tries: len(refused) >= tries)
        rig.skip(100)
    rig.pods[0].tap = untouched
    assert interrupted(leaving)
    assert rig.commits == [(step, "preemption")]
    assert rig.ranks[0].saves == [(step, "preemption")]


CLASH = "lambda c: (write(c), c.declare(c.directory / 'weights-0', 8, c.rank))"


@pytest.mark.parametrize(
    ("policy", "script"), [({}, "loop(2)"), ({"every_steps": 1}, "train(2)")], ids=["last", "first"]
)
def test_files_that_can_never_be_committed_fail_the_job(rig, policy, script):
    for rank in rig.start(**policy):
        rank.next_save(CLASH)
        rank.next_save(CLASH)
    rig.begin(script)
    assert "weights-0 with different contents" in rig.fatal()
