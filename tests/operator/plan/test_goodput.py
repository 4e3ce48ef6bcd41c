"""Tests how every second of a job's life is assigned to one part of its goodput."""

from dataclasses import replace

import pytest

from laststep_common.protocol.messages import Committed, Measures
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.api.status.totals import PARTS
from laststep_operator.plan.objects import Notice
from laststep_store.schema import keys
from laststep_store.schema.records import Hang, WatchdogState
from tests.operator.plan.world import World

TAINT = Notice("taint spot", lead_seconds=120, kind="taint")


@pytest.fixture
def world():
    world = World(handoverTimeout="0s")
    world.born = world.now
    return world


def parts(world):
    """Those that are not zero, as read back from the API server. They add up to the job's age."""
    stored = TrainingJobStatus.model_validate_json(world.status.model_dump_json())
    seconds = stored.goodput.at(world.now)
    assert tuple(seconds) == PARTS
    assert sum(seconds.values()) == pytest.approx(world.now - world.born, abs=0.002)
    return {part: round(value, 2) for part, value in seconds.items() if value}


def launch(world, wait=0, start=0, resume=None):
    """The next attempt, up to its gate."""
    world.settle()
    world.now += wait
    world.get_ready()
    world.settle()
    world.train(joined=False)
    if resume is not None:
        checkpoint = Committed("uuid", "name", resume, "periodic", 2)
        world.put(keys.CHECKPOINT_STATE, replace(world.records.checkpoint_state, resume=checkpoint))
    world.now += start
    world.put(keys.ROUNDS, replace(world.records.rounds, gate="open"))
    return world


def work(world, seconds, step, **totals):
    """`totals` are since the gate. The operator does not look."""
    world.now += seconds
    for worker in 0, 1:
        world.report(worker, joined=1, step=step, measures=Measures(**totals))


def lose_a_worker(world):
    world.terminate(1, disrupted=True)
    world.answer()
    assert world.end.cause == "WorkerLost"


def test_each_phase_of_a_jobs_life_is_counted_to_its_part(world):
    launch(world, wait=30, start=20).settle()
    work(world, 105, 100, training_seconds=100, stall_seconds=5)
    world.save(60)
    work(world, 0, 100, training_seconds=100, stall_seconds=5)
    world.settle()
    assert parts(world) == {"waiting": 30, "starting": 20, "training": 100, "save_stall": 5}

    world.now += 8
    lose_a_worker(world)
    launch(world, wait=40, start=10, resume=60).settle()
    assert world.status.goodput.current == "restoring"
    work(world, 7, 60, restore_seconds=7)
    world.settle()
    assert world.status.goodput.current == "repeated_work"
    work(world, 90, 150, restore_seconds=7, training_seconds=90)
    world.settle()

    world.spec = world.spec.model_copy(update={"suspend": True})
    world.now += 3
    world.interrupt(150, "suspend")
    world.settle(1000)
    assert parts(world) == {
        "waiting": 70,
        "starting": 30,
        "restoring": 7,
        "training": 150,
        "save_stall": 8,
        "repeated_work": 48,
        "suspended": 1000,
    }
    assert (world.status.totals.steps_lost, world.status.totals.restores) == (40, 1)


def test_a_restore_of_under_a_millisecond_is_counted(world):
    launch(world, resume=60).settle()
    work(world, 1, 60, restore_seconds=0.0002)
    world.settle()
    assert (world.status.totals.restores, world.status.goodput.current) == (1, "training")


def test_an_operator_that_was_down_counts_the_same_from_the_ranks_totals(world):
    launch(world, start=20)
    work(world, 3600, 3500, training_seconds=3500, stall_seconds=100)
    world.settle()
    assert parts(world) == {"starting": 20, "training": 3500, "save_stall": 100}


def test_ranks_that_ended_while_the_operator_was_away_have_waited_since(world):
    launch(world).settle()
    work(world, 50, 50, training_seconds=50)
    world.exit(0, 1)
    world.exit(1, 1)
    world.now += 600
    world.answer()
    assert parts(world) == {"training": 50, "waiting": 600}


def test_a_hang_turns_out_not_to_have_been_training(world):
    launch(world).settle()
    work(world, 50, 50, training_seconds=50)
    world.settle(600)
    assert parts(world) == {"training": 650}
    world.put(keys.WATCHDOG_STATE, WatchdogState(world.attempt.token, hang=Hang("step", 600)))
    world.answer()
    assert parts(world) == {"training": 50, "repeated_work": 600}
    assert world.status.totals.hangs == 1


def test_time_alone_writes_nothing_and_a_finished_job_ages_no_more(world):
    world.settle()
    waiting = world.status
    world.settle(60)
    assert world.status.goodput == waiting.goodput
    launch(world).settle()
    work(world, 10, 100, training_seconds=10)
    world.complete()
    ended = parts(world)
    world.settle(3600)
    assert {k: v for k, v in world.status.goodput.at(world.now).items() if v} == ended


def test_goodput_is_counted_from_when_the_job_was_created(world):
    world.created_at = world.born = world.now - 90
    world.settle()
    assert parts(world) == {"waiting": 90}


def test_a_script_that_never_joins_trains_while_it_runs(world):
    world.start(joined=False).settle(60)
    assert parts(world) == {"starting": 60}
    world.settle(3540)
    assert parts(world) == {"training": 3600}
    world.report(0, joined=1)
    world.settle()
    assert parts(world) == {"starting": 3600}


def test_a_short_script_that_never_joins_has_trained_once_it_succeeds(world):
    world.start(joined=False).settle(60)
    world.exit(0, 0)
    world.exit(1, 0)
    world.settle()
    assert (world.status.phase, parts(world)) == ("Succeeded", {"training": 60})


def test_the_store_going_away_or_being_wiped_loses_no_second(world):
    launch(world).settle()
    work(world, 50, 50, training_seconds=50)
    world.settle()
    world.connected = False
    world.settle(100)
    world.connected, world.store = True, {}
    world.settle()
    assert (world.end.cause, parts(world)) == ("StoreReset", {"training": 150})


@pytest.mark.parametrize("seconds", [-5.0, 1e9, 1e300])
def test_no_report_counts_more_time_than_has_passed(world, seconds):
    launch(world).settle()
    work(world, 10, 10, training_seconds=seconds, stall_seconds=seconds, restore_seconds=seconds)
    world.settle()
    assert sum(parts(world).values()) == 10


def test_energy_adds_up_over_attempts_and_is_absent_without_nvml(world):
    launch(world).settle()
    work(world, 10, 10, training_seconds=10)
    world.settle()
    assert world.status.totals.joules is None
    work(world, 10, 20, training_seconds=20, joules={"a": 100.0, "b": 50.0})
    lose_a_worker(world)
    launch(world).settle()
    work(world, 10, 10, training_seconds=10, joules={"a": 30.0})
    world.settle()
    assert world.status.totals.joules == 180


def test_a_failed_job_is_suspended_until_its_retry():
    world = World(maxFailures=0)
    world.born = world.now
    launch(world).settle()
    work(world, 10, 10, training_seconds=10)
    world.fail()
    assert (world.status.phase, world.status.goodput.current) == ("Failed", None)
    world.pods, world.commands = {}, {"retry": "1"}
    world.settle(500)
    assert parts(world) == {"training": 10, "repeated_work": 1, "suspended": 500}


def test_a_missed_notice_takes_no_margin_from_an_earlier_save(world):
    world.start(step=10).save(5, "preemption")
    world.settle(60)
    world.notify(0, TAINT)
    world.terminate(0, disrupted=True)
    world.answer()
    assert (world.end.cause, world.status.totals.notice_margin_seconds) == ("Preempted", None)


def test_each_notice_has_one_outcome(world):
    world.start(step=10)
    world.notify(1, TAINT)
    world.notify(1)
    assert world.status.totals.notices == {"taint": {"withdrawn": 1}}

    world.notify(1, TAINT, Notice("condition Sick", lead_seconds=300, kind="condition"))
    world.now += 20
    world.interrupt(11)
    assert world.status.totals.notice_margin_seconds == 100

    world.start(step=30)
    world.notify(0, Notice('node agent: "any text"', kind="agent"))
    world.terminate(0, disrupted=True)
    world.answer()
    world.settle()
    assert world.status.totals.notices == {
        "taint": {"withdrawn": 1, "saved": 1},
        "agent": {"missed": 1},
    }
    assert world.status.totals.steps_lost == 19
