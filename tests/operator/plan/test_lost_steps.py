"""The count of lost steps is true although a report is stale, or a save was not committed."""

import pytest

from laststep_common.protocol.messages import Committed, Measures
from laststep_operator.api.status.timeline import Span, read
from laststep_store.schema import keys
from laststep_store.schema.records import CheckpointState
from tests.operator.plan.world import World


def resume_from(world, step):
    """The next attempt, whose coordinator chooses the checkpoint of `step`."""
    world.settle()
    world.get_ready()
    world.settle()
    resume = Committed("", "adopted", step, "preemption", 2)
    world.put(
        keys.CHECKPOINT_STATE, CheckpointState(world.attempt.token, ready=True, resume=resume)
    )
    world.settle()


def trained_to_238(**report):
    world = World().start()
    world.save(10)
    for worker in 0, 1:
        world.report(worker, step=238, **report)
    world.settle()
    return world


def test_the_report_of_a_sidecar_that_is_away_does_not_hold_the_count_back():
    world = World().start()
    world.save(10)
    world.lapse(1)
    world.report(0, step=238, measures=Measures(training_seconds=50))
    world.settle(50)
    assert (world.status.step, world.status.goodput.booked.step) == (238, 238)
    world.terminate(0, disrupted=True)
    world.answer()
    assert (world.end.step, world.end.steps_lost) == (238, 228)
    assert world.status.goodput.furthest_step == 238
    world.settle()
    assert world.status.step == 238


@pytest.mark.parametrize(("resumed", "lost"), [(10, 228), (230, 8), (238, 0), (239, 0)])
def test_steps_in_a_save_that_the_next_attempt_adopts_are_not_lost(resumed, lost):
    world = trained_to_238(saves_begun=2)
    world.terminate(1, disrupted=True)
    world.answer()
    assert (world.status.totals.steps_lost, world.status.totals.steps_unconfirmed) == (228, 228)
    resume_from(world, resumed)
    world.settle()
    assert (world.status.totals.steps_lost, world.status.totals.steps_unconfirmed) == (lost, 0)
    assert (world.end.steps_lost, world.end.steps_recovered) == (lost, 228 - lost)
    assert read(Span, world.status.chronicle.attempts)[0].steps_lost == lost
    assert ("recovered/1" in world.events) == (resumed > 10)
    assert world.counts == (2, 1, 0)


def test_steps_are_lost_for_certain_if_a_surviving_worker_had_begun_no_save():
    world = trained_to_238(saves_begun=1)
    world.terminate(1, disrupted=True)
    world.answer()
    assert (world.status.totals.steps_lost, world.status.totals.steps_unconfirmed) == (228, 0)


def test_the_status_says_that_the_next_attempt_waits_for_the_last_ones_upload():
    world = trained_to_238(saves_begun=2)
    world.fail()
    world.settle()
    world.get_ready()
    world.settle()
    token = world.attempt.token
    world.report(1, token=token, uploading=True, storage_error="no answer")
    world.put(keys.CHECKPOINT_STATE, CheckpointState(token, inherited=("save",)))
    world.settle()
    assert "upload" not in world.status.message
    world.put(keys.CHECKPOINT_STATE, CheckpointState(token, awaits_storage=True))
    world.settle()
    assert world.status.message.endswith("worker 1 to upload the last attempt's save: no answer")
