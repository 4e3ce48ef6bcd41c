import asyncio
import contextlib

import pytest

from laststep_operator.controller import workqueue as queue_module
from laststep_operator.controller.token_bucket import TokenBucket
from laststep_operator.controller.workqueue import MAX_CONCURRENT_RECONCILES, Priority, WorkQueue
from laststep_operator.executor import Result
from tests.operator.controller.helpers import eventually, running


@contextlib.asynccontextmanager
async def working(reconcile):
    queue = WorkQueue(lambda _: Priority.RUNNING)
    async with running(queue.run(reconcile)):
        await asyncio.sleep(0)
        yield queue
    assert not queue._running


async def test_adds_during_a_reconcile_become_one_more_reconcile():
    reconciles, go_on = [], asyncio.Event()

    async def reconcile(key, _):
        reconciles.append(key)
        await go_on.wait()
        return Result()

    async with working(reconcile) as queue:
        queue.add("job")
        await eventually(lambda: reconciles)
        for _ in range(10):
            queue.add("job")
        go_on.set()
        await eventually(lambda: not queue._running and not queue._pending)
        assert (reconciles, queue._timers) == (["job", "job"], {})


async def test_stuck_and_failing_jobs_hold_up_no_other():
    reconciles = []

    async def reconcile(key, _):
        reconciles.append(key)
        if key == "stuck":
            await asyncio.Event().wait()
        if key == "failing":
            raise ZeroDivisionError
        return Result(0.01 if reconciles.count(key) < 3 else None)

    async with working(reconcile) as queue:
        for key in "stuck", "failing", "healthy":
            queue.add(key)
        await eventually(
            lambda: reconciles.count("failing") >= 3 and reconciles.count("healthy") == 3
        )
        assert reconciles.count("stuck") == 1


async def test_the_more_urgent_go_first_whenever_they_came():
    reconciles = []

    async def reconcile(key, _):
        reconciles.append(key)
        return Result()

    async with working(reconcile) as queue:
        queue.add("finished", Priority.IDLE)
        queue.add("noticed", Priority.WAITING)
        queue.add("waiting", Priority.WAITING)
        queue.add("running")
        queue.add("noticed", Priority.NOTICE)
        await eventually(lambda: "finished" in reconciles)
    assert reconciles == ["noticed", "running", "waiting", "finished"]


async def test_a_notice_gets_through_when_every_reconcile_is_stuck():
    contexts = {}

    async def reconcile(key, context):
        contexts[key] = context
        await asyncio.Event().wait()

    async with working(reconcile) as queue:
        for key in range(1000):
            queue.add(key)
        await eventually(lambda: len(contexts) == MAX_CONCURRENT_RECONCILES)
        queue.add(999, Priority.NOTICE)
        queue.add(0, Priority.NOTICE)
        await eventually(lambda: 999 in contexts)
    assert len(contexts) == MAX_CONCURRENT_RECONCILES + 1
    assert [key for key, context in contexts.items() if context.noticed.is_set()] == [0]


async def test_progress_is_written_in_order_and_within_the_rate_limit(monkeypatch):
    monkeypatch.setattr(queue_module, "PROGRESS_SECONDS", 0)
    shown, others = [], []

    async def reconcile(key, context):
        (shown if context.may_write_progress else others).append(key)
        return Result()

    async with working(reconcile) as queue:
        queue._rate_limits[Priority.PROGRESS] = TokenBucket(1e-6, burst=4)
        for key in 100 * list(range(50)):
            queue.add(key, Priority.PROGRESS)
        await eventually(lambda: len(shown) == 5)
        queue.add("last", Priority.IDLE)
        await eventually(lambda: others)
    assert (shown, others) == ([0, 1, 2, 3, 4], ["last"])


async def test_a_slow_write_of_progress_holds_back_the_next(monkeypatch):
    monkeypatch.setattr(queue_module, "PROGRESS_SECONDS", 0)
    contexts = {}

    async def reconcile(key, context):
        contexts[key] = context
        await asyncio.Event().wait()

    async with working(reconcile) as queue:
        for key in "first", "second":
            queue.add(key, Priority.PROGRESS)
        queue.add("last", Priority.IDLE)
        await eventually(lambda: "last" in contexts)
        assert "second" not in contexts
        contexts["first"].may_write_progress = False
        await eventually(lambda: "second" in contexts)


async def test_unwritten_progress_gets_a_reconcile_of_its_own(monkeypatch):
    monkeypatch.setattr(queue_module, "PROGRESS_SECONDS", 0)
    reconciles = []

    async def reconcile(_, context):
        reconciles.append(context.may_write_progress)
        context.progress_pending = not context.may_write_progress
        return Result()

    async with working(reconcile) as queue:
        queue.add("job")
        await eventually(lambda: len(reconciles) == 2)
    assert reconciles == [False, True]


def test_a_token_bucket_does_not_fill_past_its_burst():
    bucket, granted = TokenBucket(per_second=10, burst=5), 0
    for now in (1000 + tick / 1000 for tick in range(10_000)):
        if bucket.wait(now) == 0:
            bucket.spend(now)
            granted += 1
    assert granted == pytest.approx(5 + 10 * 10, abs=1)
