"""Tests the timeline of a job's life that its status keeps."""

import itertools

from laststep_operator.api.status import JobTimeline
from laststep_operator.api.status.timeline import NoticeEntry, Point, Saved, Span, read
from laststep_operator.plan.objects import Notice
from tests.operator.plan.world import World


def train_to(world, step, seconds=10, **metrics):
    for worker in (0, 1):
        world.report(worker, step=step, metrics=metrics or {"lr": 0.1, "loss": 1 / step})
    world.settle(seconds)


def preempt(world, step, source="taint spot"):
    world.notify(1, Notice(source))
    world.interrupt(step)
    world.start(step)


def test_the_timeline_records_attempts_saves_notices_and_the_loss():
    world = World(handoverTimeout="0s").start(10)
    began = world.now
    train_to(world, 20)
    world.save(20, error="disk full")
    train_to(world, 40)
    preempt(world, 41)
    train_to(world, 50)
    world.fail()
    world.start(41).complete(100)

    chronicle = world.status.chronicle
    spans = read(Span, chronicle.attempts)
    assert [(s.first, s.start - began, s.end - began, s.steps_lost, s.cause) for s in spans] == [
        (1, 0, 20, 0, "Preempted"),
        (2, 20, 31, 9, "RankFailed"),
        (3, 31, 31, 0, "Completed"),
    ]
    assert [(s.step, s.outcome, s.reason) for s in read(Saved, chronicle.saves)] == [
        (20, "failed", "periodic"),
        (41, "committed", "preemption"),
        (100, "committed", "final"),
    ]
    assert read(NoticeEntry, chronicle.notices) == [
        (began + 20, 30, "notice", "taint spot for worker 1 on node-1")
    ]
    curve = {point.step: point.value for point in read(Point, chronicle.curve)}
    assert (chronicle.metric, curve[20], curve[40], curve[50]) == ("loss", 0.05, 0.025, 0.02)


def test_a_crash_before_an_attempt_is_not_taken_for_its_end():
    world = World().crash_at_start().start(10)
    world.complete()
    assert [(end.attempt, end.cause) for end in world.status.history] == [
        (1, "RankFailed"),
        (1, "Completed"),
    ]
    assert [span.cause for span in read(Span, world.status.chronicle.attempts)] == ["Completed"]


def test_the_timeline_is_never_the_only_change():
    world = World().start(10)
    train_to(world, 20)
    forgotten = world.status.model_copy(update={"chronicle": None})
    world.now += 60
    assert world.plan(forgotten).status == forgotten


def test_a_long_life_stays_small_and_keeps_its_shape():
    world, step = World(handoverTimeout="0s").start(10), 10
    began = world.now
    for _ in range(45):
        for _ in range(2):
            train_to(world, step := step + 10_000, seconds=3600)
        world.save(step)
        world.settle()
        preempt(world, step, "x" * 500)

    chronicle = world.status.chronicle
    assert len(chronicle.model_dump_json()) < 7 * 1024
    spans = read(Span, chronicle.attempts)
    numbers = [number for span in spans for number in range(span.first, span.last + 1)]
    assert (numbers, spans[0].start) == (list(range(1, 47)), began)
    steps = [point.step for point in read(Point, chronicle.curve)]
    assert (steps[0], steps[-1]) == (10_010, step)
    assert max(b - a for a, b in itertools.pairwise(steps)) <= step / 30
    assert sum(save.reason == "preemption" for save in read(Saved, chronicle.saves)) >= 28


def test_the_curve_moves_to_a_likelier_loss_and_stays_there():
    world = World().start(10)
    followed = []
    for step, name in enumerate(["speed", "val loss", "train/loss", "aux_loss", "speed"], 11):
        train_to(world, step, **{name: 1.0})
        followed.append(world.status.chronicle.metric)
    assert followed == ["speed", "val loss", "train/loss", "train/loss", "train/loss"]
    assert [point.step for point in read(Point, world.status.chronicle.curve)] == [13]


def test_garbage_in_the_timeline_or_in_the_store_stops_nothing():
    world = World().start(10)
    junk = ["", "1 2", "a b c d e f g h"] * 30
    garbled = JobTimeline(attempts=junk, saves=junk, notices=junk, metric="loss", curve=junk)
    world.status = world.status.model_copy(update={"chronicle": garbled})
    now, world.now = world.now, 1e300
    world.save(11, error="disk full")
    world.now = now
    train_to(world, 13)
    assert [save.time for save in read(Saved, world.status.chronicle.saves)] == [now + 10]
    assert [point.step for point in read(Point, world.status.chronicle.curve)] == [13]
