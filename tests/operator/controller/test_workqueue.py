import asyncio
import contextlib

import pytest

from laststep_operator.controller import workqueue as queue_module
from laststep_operator.controller.token_bucket import TokenBucket
from laststep_operator.controller.workqueue import MAX_CONCURRENT_RECONCILES, Lane, WorkQueue
from tests.operator.controller.helpers import eventually, running


@contextlib.asynccontextmanager
async def working(reconcile):
    queue = WorkQueue(lambda _: Lane.RUNNING)
    async with running(queue.run(reconcile)):
        await asyncio.sleep(0)
        yield queue
    assert not queue._running


async def test_wakes_during_a_pass_become_one_more_pass():
    passes, go_on = [], asyncio.Event()

    async def reconcile(key, _):
        passes.append(key)
        await go_on.wait()

    async with working(reconcile) as queue:
        queue.wake("job")
        await eventually(lambda: passes)
        for _ in range(10):
            queue.wake("job")
        go_on.set()
        await eventually(lambda: not queue._running and not queue._pending)
        assert (passes, queue._timers) == (["job", "job"], {})


async def test_stuck_and_failing_jobs_hold_up_no_other():
    passes = []

    async def reconcile(key, _):
        passes.append(key)
        if key == "stuck":
            await asyncio.Event().wait()
        if key == "failing":
            raise ZeroDivisionError
        return 0.01 if passes.count(key) < 3 else None

    async with working(reconcile) as queue:
        for key in "stuck", "failing", "healthy":
            queue.wake(key)
        await eventually(lambda: passes.count("failing") >= 3 and passes.count("healthy") == 3)
        assert passes.count("stuck") == 1


async def test_the_more_urgent_go_first_whenever_they_came():
    passes = []

    async def reconcile(key, _):
        passes.append(key)

    async with working(reconcile) as queue:
        queue.wake("finished", Lane.IDLE)
        queue.wake("noticed", Lane.WAITING)
        queue.wake("waiting", Lane.WAITING)
        queue.wake("running")
        queue.wake("noticed", Lane.NOTICE)
        await eventually(lambda: "finished" in passes)
    assert passes == ["noticed", "running", "waiting", "finished"]


async def test_a_notice_gets_through_when_every_pass_is_stuck():
    turns = {}

    async def reconcile(key, turn):
        turns[key] = turn
        await asyncio.Event().wait()

    async with working(reconcile) as queue:
        for key in range(1000):
            queue.wake(key)
        await eventually(lambda: len(turns) == MAX_CONCURRENT_RECONCILES)
        queue.wake(999, Lane.NOTICE)
        queue.wake(0, Lane.NOTICE)
        await eventually(lambda: 999 in turns)
    assert len(turns) == MAX_CONCURRENT_RECONCILES + 1
    assert [key for key, turn in turns.items() if turn.noticed.is_set()] == [0]


async def test_progress_is_shown_in_turn_and_within_the_fleet_s_allowance(monkeypatch):
    monkeypatch.setattr(queue_module, "PROGRESS_SECONDS", 0)
    shown, others = [], []

    async def reconcile(key, turn):
        (shown if turn.may_write_progress else others).append(key)

    async with working(reconcile) as queue:
        queue._rate_limits[Lane.PROGRESS] = TokenBucket(1e-6, burst=4)
        for key in 100 * list(range(50)):
            queue.wake(key, Lane.PROGRESS)
        await eventually(lambda: len(shown) == 5)
        queue.wake("last", Lane.IDLE)
        await eventually(lambda: others)
    assert (shown, others) == ([0, 1, 2, 3, 4], ["last"])


async def test_a_slow_write_of_progress_holds_back_the_next(monkeypatch):
    monkeypatch.setattr(queue_module, "PROGRESS_SECONDS", 0)
    turns = {}

    async def reconcile(key, turn):
        turns[key] = turn
        await asyncio.Event().wait()

    async with working(reconcile) as queue:
        for key in "first", "second":
            queue.wake(key, Lane.PROGRESS)
        queue.wake("last", Lane.IDLE)
        await eventually(lambda: "last" in turns)
        assert "second" not in turns
        turns["first"].may_write_progress = False
        await eventually(lambda: "second" in turns)


async def test_progress_that_a_pass_left_unwritten_gets_a_pass_of_its_own(monkeypatch):
    monkeypatch.setattr(queue_module, "PROGRESS_SECONDS", 0)
    passes = []

    async def reconcile(_, turn):
        passes.append(turn.may_write_progress)
        turn.progress_pending = not turn.may_write_progress

    async with working(reconcile) as queue:
        queue.wake("job")
        await eventually(lambda: len(passes) == 2)
    assert passes == [False, True]


def test_an_allowance_does_not_grow_past_its_burst():
    allowance, granted = TokenBucket(per_second=10, burst=5), 0
    for now in (1000 + tick / 1000 for tick in range(10_000)):
        if allowance.wait(now) == 0:
            allowance.spend(now)
            granted += 1
    assert granted == pytest.approx(5 + 10 * 10, abs=1)
