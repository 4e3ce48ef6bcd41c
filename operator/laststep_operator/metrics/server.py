"""Serves /metrics and /healthz over HTTP."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from laststep_operator.metrics.figures import JobFigures
from laststep_operator.metrics.page import Page
from laststep_operator.metrics.table import LEADER, LOOP_LAG, STORE_CONNECTED, STORE_OVER_SHARE

_LAG_TIMER_SECONDS = 0.25
_SLICE_SECONDS = 0.0005

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class OperatorState:
    """What one scrape of /metrics shows of the operator and its jobs."""

    leader: bool
    store_connected: bool
    jobs: Iterable[JobFigures]
    over_share: Iterable[str] = ()
    """The namespaces that have no access to the store."""


async def _in_slices(items: Iterable[_Item]) -> AsyncIterator[list[_Item]]:
    """Yields the items in batches, and lets the event loop run after each `_SLICE_SECONDS`.

    A thread would be worse, because the loop would wait for the GIL after each of its system calls.
    """
    some, due = [], time.monotonic() + _SLICE_SECONDS
    for item in items:
        some.append(item)
        if time.monotonic() > due:
            yield some
            await asyncio.sleep(0)
            some, due = [], time.monotonic() + _SLICE_SECONDS
    yield some


async def serve(
    address: str | None,
    port: int,
    read: Callable[[], OperatorState],
    stale: Callable[[], list[str]],
) -> NoReturn:
    """Serves /metrics and /healthz, and measures the event loop's lag, until it is cancelled.

    `read` is called once for each scrape. /healthz fails while `stale` names a resource whose watch
    has stopped working.
    """
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    leader = Gauge(LEADER.name, LEADER.help, registry=registry)
    connected = Gauge(STORE_CONNECTED.name, STORE_CONNECTED.help, registry=registry)
    over_share = Gauge(
        STORE_OVER_SHARE.name, STORE_OVER_SHARE.help, STORE_OVER_SHARE.labels, registry=registry
    )
    lag = Histogram(LOOP_LAG.name, LOOP_LAG.help, buckets=LOOP_LAG.buckets, registry=registry)
    page, rendering = Page(), asyncio.Lock()

    async def metrics(request: web.Request) -> web.StreamResponse:
        # One scrape at a time: each further one would lengthen every iteration of the event loop.
        async with rendering:
            reading = read()
            leader.set(reading.leader)
            connected.set(reading.store_connected)
            over_share.clear()
            for namespace in reading.over_share:
                over_share.labels(namespace).set(1)
            jobs = [job async for some in _in_slices(reading.jobs) for job in some]
            parts = [generate_latest(registry)]
            parts += [b"".join(some) async for some in _in_slices(page.render(jobs))]
        # In parts: a full cluster's page is too large to copy in one iteration of the loop.
        response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
        response.enable_compression()
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for part in parts:
                await response.write(part)
                await asyncio.sleep(0)
        return response

    async def health(_: web.Request) -> web.Response:
        if kinds := stale():
            return web.Response(status=503, text=f"stale watches: {', '.join(kinds)}\n")
        return web.Response(text="ok\n")

    application = web.Application()
    application.add_routes([web.get("/metrics", metrics), web.get("/healthz", health)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, address, port).start()
        while True:
            due = time.monotonic() + _LAG_TIMER_SECONDS
            await asyncio.sleep(_LAG_TIMER_SECONDS)
            lag.observe(max(0.0, time.monotonic() - due))
    finally:
        await runner.cleanup()
