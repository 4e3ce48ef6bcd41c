"""Real ranks and sidecars: the record of the first time outlives the ranks and their pods."""

import pytest

from laststep_common.protocol.messages import Difference
from laststep_store.schema import keys
from laststep_store.schema.record_cache import decode
from laststep_store.schema.records import Rollback, StepHistory
from tests.sidecar.rig import until

FEEDING = """
from laststep._resume_check.recorder import saw_batch

def feed(until, offset=0):
    while job.step < until:
        saw_batch([job.step + offset])
        train(job.step + 1)
"""


def feed(rig, *calls):
    for rank in rig.ranks:
        rank.run(FEEDING)
    for future in [rank.begin(call) for rank, call in zip(rig.ranks, calls, strict=True)]:
        future.result(30)


def stored_steps(rig, number=0):
    value = rig.records.raw.get(f"{keys.STEPS}{number}")
    history = decode(StepHistory, value).series if value else ()
    return [record.step for series in history for record in series.steps]


def lose_steps_5_to_7(rig, workers):
    rig.start(workers=workers, every_steps=5)
    feed(rig, *["feed(8)"] * workers)
    rig.tidied(1)
    until(lambda: all(stored_steps(rig, rank) == [5, 6, 7] for rank in range(workers)))


def differences_at_the_end(rig):
    """The reports that brought the final save's results hold all that was found before it."""
    until(lambda: all(pod.service.sidecar.worker.repeats.earlier is not None for pod in rig.pods))
    rig.all("job.finish()")
    return [each for report in rig.records.member_reports() for each in report.differences]


def test_a_difference_names_the_item_the_step_and_the_rank_after_all_pods_were_lost(rig):
    lose_steps_5_to_7(rig, workers=2)
    assert rig.restart() == [5, 5]
    feed(rig, "feed(8)", "(feed(6), feed(8, offset=1))")

    (found,) = differences_at_the_end(rig)
    assert found == Difference("batch", found.message, step=6, rank=1)


def test_the_first_time_is_kept_through_an_attempt_that_did_not_get_as_far(rig):
    lose_steps_5_to_7(rig, workers=1)
    rig.restart()
    feed(rig, "feed(6)")
    until(lambda: rig.report(0).step == 6)
    rig.restart()
    feed(rig, "(feed(7), feed(8, offset=1))")

    assert [each.step for each in differences_at_the_end(rig)] == [7]


@pytest.mark.parametrize("change", [{"ranks": 2}, {"rollback": Rollback(5)}], ids=str)
def test_other_batches_after_a_resize_or_a_rollback_raise_no_alarm(rig, change):
    lose_steps_5_to_7(rig, workers=1)
    rig.kill()
    for rank in rig.launch(workers=1, **change):
        rank.run("state.load = lambda checkpoint: None")
    assert set(rig.all("join()")) == {5}
    feed(rig, *["feed(8, offset=1)"] * len(rig.ranks))

    assert differences_at_the_end(rig) == []


def test_steps_before_the_first_checkpoint_are_not_recorded(rig):
    rig.start(workers=1)
    feed(rig, "feed(8)")

    assert differences_at_the_end(rig) == []
    assert stored_steps(rig) == []


def test_a_garbled_record_is_passed_over_and_replaced(rig):
    lose_steps_5_to_7(rig, workers=1)
    rig.commit(rig.records.transaction().put(f"{keys.STEPS}0", b'{"setup": 1'))
    rig.restart()
    feed(rig, "feed(6, offset=1)")

    until(lambda: b"series" in rig.records.raw[f"{keys.STEPS}0"])
    assert (stored_steps(rig), differences_at_the_end(rig)) == ([5], [])


def test_the_store_keeps_the_steps_after_the_checkpoint_that_would_be_resumed(rig):
    (rank,) = rig.start(workers=1, every_steps=2)
    feed(rig, "feed(3)")
    rig.tidied(1)
    until(lambda: stored_steps(rig) == [2])
    for _ in range(4):
        rank.next_save("on_full_disk")
    feed(rig, "feed(11)")

    until(lambda: stored_steps(rig) == [2, 3, 8, 9, 10])
