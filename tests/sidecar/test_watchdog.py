"""When the watchdog takes silent ranks for hung."""

import signal

import pytest

from laststep_common.protocol.messages import Save
from laststep_sidecar.coordinator.watchdog import Watchdog
from laststep_sidecar.timeouts import background_save_timeout
from laststep_store.schema.records import (
    Attempt,
    CheckpointState,
    Hang,
    Outcome,
    Policy,
    Report,
    WatchdogState,
)
from tests.sidecar.rig import until

DAY = 24 * 3600


class Watch:
    """A watchdog that looks once a second at two workers."""

    def __init__(self, **policy):
        self.attempt = Attempt("job", 1, "token", "running", ("a", "b"), policy=Policy(**policy))
        self.watchdog, self.watchdog_state, self.now, self.beat = (
            Watchdog(),
            WatchdogState("token"),
            0,
            0,
        )

    def spend(self, seconds, *activities, blind=False, joined=1, **fields):
        """The ranks get somewhere, then stay silent. Returns after how long it fired, if it did."""
        self.beat += joined
        reports = [
            Report(joined=joined, beat=self.beat, activities=(name,) * joined, **fields)
            for name in (activities * 2)[:2]
        ]
        for second in range(seconds):
            self.now += 1
            self.watchdog_state = self.watchdog.look(
                self.watchdog_state, self.attempt, reports, blind, self.now
            )
            if self.watchdog_state.hang:
                return second
        return None


def about(seconds):
    return pytest.approx(seconds, abs=10)


def test_it_never_fires_before_10_minutes_however_quick_the_steps():
    watch = Watch()
    for _ in range(20):
        watch.spend(1, "step")
    assert 600 <= watch.spend(DAY, "step") <= 610
    assert watch.watchdog_state.hang.activity == "step"


def test_a_save_that_waits_for_storage_to_come_back_is_no_hang():
    watch = Watch(timeouts={"save": 60, "step": 60})
    assert watch.spend(7200, "save", storage_error="the bucket does not answer") is None
    assert watch.spend(7200, "step", storage_error="the bucket does not answer") == about(60)


def test_slow_steps_lengthen_the_timeout():
    watch = Watch()
    assert [watch.spend(1000, "step") for _ in range(3)] == [None] * 3
    assert watch.spend(DAY, "step") == about(5000)


@pytest.mark.parametrize("activity", ["startup", "step", "save", "section:eval"])
def test_each_activity_has_a_timeout_of_its_own(activity):
    timeouts = {"startup": 20, "step": 40, "save": 60, "section:eval": 80}
    watch = Watch(timeouts=timeouts)
    assert watch.spend(DAY, activity) == about(timeouts[activity])
    assert watch.watchdog_state.hang.activity == activity


def test_a_rank_that_waits_for_anothers_section_gets_that_sections_time():
    watch = Watch(timeouts={"step": 10, "section:eval": 500})
    assert watch.spend(DAY, "step", "section:eval") == about(500)
    assert watch.watchdog_state.hang.activity == "section:eval"


def test_what_it_has_seen_holds_for_the_next_attempt():
    first = Watch()
    first.spend(400, "section:eval")
    first.spend(1, "step")
    assert Watch(longest_seconds=first.watchdog_state.longest_seconds).spend(
        DAY, "section:eval"
    ) == about(2000)


def test_a_timeout_that_fired_is_longer_next_time():
    first = Watch(longest_seconds={"step": 1})
    assert first.spend(DAY, "step") == about(600)
    assert Watch(longest_seconds=first.watchdog_state.longest_seconds).spend(DAY, "step") == about(
        1200
    )


def test_the_watchdog_ignores_time_at_a_fence():
    assert Watch(timeouts={"step": 10}).spend(1000, "step", waiting=True) is None


def test_silence_means_nothing_while_the_store_or_a_sidecar_is_away():
    assert Watch(timeouts={"step": 10}).spend(1000, "step", blind=True) is None


def test_the_sidecars_own_absence_is_no_silence():
    watch = Watch(timeouts={"step": 100})
    watch.spend(2, "step")
    watch.now, watch.beat = watch.now + DAY, watch.beat - 1
    assert watch.spend(DAY, "step") == about(100)


def test_ranks_that_never_join_have_no_watchdog_unless_asked():
    assert Watch().spend(2 * 3600, "startup", joined=0) is None
    assert Watch(timeouts={"startup": 50}).spend(DAY, "startup", joined=0) == about(50)


def test_what_follows_the_loop_may_take_any_time():
    assert Watch(timeouts={"step": 10}).spend(2 * 3600, "done") is None


def test_a_slow_restore_is_not_taken_for_a_slow_step():
    watch = Watch(timeouts={"step": 10}, longest_seconds={"startup": 5})
    assert watch.spend(3000, "restore") is None


def time_flies(rig):
    """Every look is a few seconds later than the one before, until there is a hang."""

    def hang():
        for _ in range(5):
            rig.skip(1)
        return (watchdog_state := rig.records.watchdog_state) and watchdog_state.hang

    return until(hang)


def test_a_real_rank_that_hangs_in_a_section_is_found(rig):
    first, _ = rig.start(timeouts={"step": 5, "section:eval": 10})
    rig.all("train(2)")
    first.begin("with job.section('eval'): threading.Event().wait()", mode="exec")
    until(lambda: rig.report(0).activities == ("section:eval",) and rig.report(1).step == 2)
    assert time_flies(rig) == Hang("section:eval", 10)


def test_a_frozen_rank_is_found_while_another_waits_for_its_stop(rig):
    first, second = rig.start(timeouts={"step": 5})
    rig.all("train(2)")
    until(lambda: rig.report(1).step == 2)
    second.process.send_signal(signal.SIGSTOP)
    first.begin("job.stop()")
    until(lambda: rig.report(0).vote)
    assert time_flies(rig).activity == "step"


@pytest.mark.parametrize("activity", ["save", "restore"])
def test_a_quick_save_or_load_does_not_shorten_the_hour_that_the_next_gets(activity):
    watch = Watch(longest_seconds={activity: 1})
    assert watch.spend(DAY, activity) == about(3600)


def test_a_background_save_that_was_given_up_gets_longer_next_time():
    given_up = Outcome(Save(0, 1, "periodic"), 0, seconds=3600, error="given up", kept=False)
    assert background_save_timeout(Policy(), CheckpointState("token")) == 3600
    assert (
        background_save_timeout(Policy(), CheckpointState("token", outcomes=(given_up,))) == 18_000
    )
