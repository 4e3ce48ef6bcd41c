"""What ranks find after a resume reaches the status, a condition and events, and stays there."""

import pytest

from laststep_cli.cluster.description import describe
from laststep_common.protocol.messages import MAX_FINDINGS, Difference, Edit
from tests.operator.plan.world import World

RATE = Edit("optimizer", "lr was 0.1 and is now 0.01")
COUNTER = Difference("model.count", "it was 8 and is 0", step=8, rank=1)
TOLD = "model.count at step 8 (attempt 1, rank 1): it was 8 and is 0"


def told(world, reason):
    return [event.message for event in world.events.values() if event.reason == reason]


def test_an_edit_is_one_event_for_all_ranks_and_attempts_and_no_condition():
    world = World(workers=2).start()
    for _ in range(2):
        world.report(0, edits=(RATE,))
        world.report(1, edits=(RATE,))
        world.fail()
        world.start()

    assert told(world, "Edited") == [
        "The script was edited: optimizer (attempt 1): lr was 0.1 and is now 0.01"
    ]
    assert world.condition("ResumeDiffers") is None


def test_a_difference_outlasts_later_attempts_and_the_end_of_the_job():
    world = World(workers=2).start()
    world.report(0, differences=(Difference("model.count", "later", step=9),))
    world.report(1, differences=(COUNTER,))
    world.fail()
    world.start()
    world.report(0, differences=(Difference("model.count", "again", step=20),))
    world.complete()
    world.store.clear()
    world.settle()

    condition = world.condition("ResumeDiffers")
    assert (world.status.phase, condition.status, condition.message) == ("Succeeded", "True", TOLD)
    assert told(world, "ResumeDiffers") == [f"The resume is not exact: {TOLD}"]


def test_a_difference_that_arrives_after_the_end_of_the_job_gets_its_event():
    world = World(workers=2).start()
    world.complete()
    world.report(1, differences=(COUNTER,))
    world.settle()

    assert world.condition("ResumeDiffers").message == TOLD
    assert len(told(world, "ResumeDiffers")) == 1


def test_the_status_keeps_the_first_differences_and_the_latest_edits():
    world = World(workers=2).start()
    for attempt in "ab":
        for worker in range(2):
            names = [f"{attempt}{worker}-{number}" for number in range(MAX_FINDINGS)]
            edits = tuple(Edit(name, "") for name in names)
            differences = tuple(Difference(name, "", 1, worker) for name in names)
            world.report(worker, edits=edits, differences=differences)
        world.settle()
        world.fail()
        world.start()

    assert [each.item[:2] for each in world.status.edits] == ["b0"] * MAX_FINDINGS
    assert [each.item[:2] for each in world.status.differences] == ["a0"] * MAX_FINDINGS


@pytest.mark.parametrize(
    "nonsense",
    [
        {"edits": (Edit("x" * 1000, ""),)},
        {"differences": (Difference("x", "x" * 1000, 1),)},
        {"differences": (Difference("x", "", 2**64),)},
        {"differences": (Difference("x", "", 1, rank=-1),)},
    ],
)
def test_nonsense_in_the_store_stays_out_of_the_status(nonsense):
    world = World(workers=2).start()
    world.report(0, **nonsense)
    world.settle()

    assert (world.status.edits, world.status.differences) == ([], [])


def test_describe_shows_both_kinds_for_a_finished_job():
    world = World(workers=2).start()
    world.report(1, edits=(RATE,), differences=(COUNTER,))
    world.complete()
    job = {"metadata": {"namespace": "team", "name": "gpt", "generation": 1}, "spec": {}}

    lines = [line.plain for line in describe(job, world.status, [], [], world.now)]

    assert f"Not exact:    {TOLD}" in lines
    assert "Edited:       optimizer (attempt 1): lr was 0.1 and is now 0.01" in lines
