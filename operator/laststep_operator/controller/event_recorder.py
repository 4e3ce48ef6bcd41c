"""Posts each of a job's Kubernetes Events once, in the background."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NoReturn

import tenacity

from laststep_operator.api.names import API_VERSION, KIND
from laststep_operator.controller.token_bucket import TokenBucket
from laststep_operator.kube.client import Api, ApiError, Body, core_path
from laststep_operator.plan.actions import Event
from laststep_store.schema.keys import JobKey

log = logging.getLogger(__name__)

_MAX_WAITING = 10_000
_MAX_REMEMBERED = 4096
_MAX_MESSAGE = 1024
_REPEATS_PER_SECOND = 10


class EventRecorder:
    """Queues the plan's events, and posts them without holding up a reconcile."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._fresh: deque[Body] = deque()
        self._repeats: deque[Body] = deque()
        self._repeat_limit = TokenBucket(_REPEATS_PER_SECOND, burst=5 * _REPEATS_PER_SECOND)
        self._wakeup = asyncio.Event()

    def record(
        self,
        job: JobKey,
        uid: str,
        events: Iterable[Event],
        recorded: dict[str, None],
        likely_repeats: bool = False,
    ) -> None:
        """Queues those of a job's Events that have not been posted yet, except `routine` ones.

        `recorded` holds the `Event.key` of each Event that was queued before, oldest first, and
        this call adds to it. `likely_repeats` says that an earlier operator process has probably
        posted these Events, so they are sent last and at a limited rate.
        """
        waiting = self._repeats if likely_repeats else self._fresh
        for event in events:
            if event.routine:
                continue
            if event.key not in recorded and len(waiting) < _MAX_WAITING:
                waiting.append(_manifest(job, uid, event))
                self._wakeup.set()
                if event.type == "Warning" and not likely_repeats:
                    log.warning("%s", event.message[:_MAX_MESSAGE], extra={"reason": event.reason})
            recorded.pop(event.key, None)
            recorded[event.key] = None
            if len(recorded) > _MAX_REMEMBERED:
                del recorded[next(iter(recorded))]

    async def run(self) -> NoReturn:
        """Posts the queued Events until it is cancelled. An Event that keeps failing is dropped."""
        while True:
            body = await self._next()
            try:
                await self._post(body)
            except ApiError as error:
                if error.reason != "AlreadyExists":
                    job = "{namespace}/{name}".format_map(body["involvedObject"])
                    log.warning(
                        "cannot post an Event, and dropped it: %s", error, extra={"job": job}
                    )

    async def _next(self) -> Body:
        """Waits for the next Event to post.

        New Events go first. Those that an earlier operator process has probably posted follow, at a
        limited rate.
        """
        while not self._fresh:
            wait = self._repeat_limit.wait(time.monotonic()) if self._repeats else None
            if wait == 0:
                self._repeat_limit.spend(time.monotonic())
                return self._repeats.popleft()
            self._wakeup.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._wakeup.wait()
        return self._fresh.popleft()

    @tenacity.retry(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, ApiError) and error.status in (0, 429, 500, 503, 504)
        ),
        wait=tenacity.wait_exponential(max=8),
        stop=tenacity.stop_after_attempt(6),
        reraise=True,
    )
    async def _post(self, body: Body) -> None:
        await self._api.request("POST", core_path(body["metadata"]["namespace"], "events"), body)


def _manifest(job: JobKey, uid: str, event: Event) -> Body:
    # The name depends on the key alone, so the API server refuses a restarted operator's repeat.
    digest = hashlib.sha256(f"{uid}/{event.key}".encode(errors="replace")).hexdigest()[:20]
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": job.namespace, "name": f"{job.name}.{digest}"},
        "involvedObject": {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "namespace": job.namespace,
            "name": job.name,
            "uid": uid,
        },
        "type": event.type,
        "reason": event.reason,
        "message": event.message[:_MAX_MESSAGE],
        "source": {"component": "laststep"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
