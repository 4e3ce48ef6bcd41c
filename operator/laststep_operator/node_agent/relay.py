"""Keeps the Node's annotation in step with the cloud's feeds."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from laststep_operator.api.notice_annotation import Entry, agent_entries, with_agent_entries
from laststep_operator.node_agent.clouds import Feed

Edit = Callable[[str | None], str | None]
"""From the annotation's present value to the one it should have."""

_RESYNC_SECONDS = 60
_RETRY_SECONDS = 1

log = logging.getLogger(__name__)


def updated(value: str | None, answers: Mapping[str, Sequence[Entry]]) -> str | None:
    """The entries of a feed that has not answered yet stay, so a restart withdraws nothing."""
    answered = tuple(f"{feed} " for feed in answers)
    kept = [entry for entry in agent_entries(value) if not entry.text.startswith(answered)]
    fresh = [
        replace(entry, text=f"{feed} {entry.text}")
        for feed, entries in answers.items()
        for entry in entries
    ]
    return with_agent_entries(value, kept + fresh)


class Relay:
    def __init__(self, feeds: Sequence[Feed], edit_annotation: Callable[[Edit], None]) -> None:
        self._feeds = feeds
        self._edit_annotation = edit_annotation
        self._answers: dict[str, list[Entry]] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Until cancelled. Each feed has its own task, so a slow one delays no other."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._publish())
            for feed in self._feeds:
                tasks.create_task(self._poll(feed))

    async def _poll(self, feed: Feed) -> None:
        complaint = _Complaint(f"read {feed.name}")
        while True:
            try:
                entries = await feed.read()
            except Exception as error:
                complaint.make(error)
            else:
                complaint.drop()
                if entries != self._answers.get(feed.name):
                    log.info("%s: %s", feed.name, ", ".join(map(str, entries)) or "no events")
                    self._answers = {**self._answers, feed.name: entries}
                    self._changed.set()
            await asyncio.sleep(feed.interval_seconds)

    async def _publish(self) -> None:
        complaint = _Complaint("annotate the node")
        while True:
            self._changed.clear()
            try:
                await asyncio.to_thread(self._edit_annotation, lambda v: updated(v, self._answers))
            except Exception as error:
                complaint.make(error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            complaint.drop()
            # Someone may overwrite the annotation, so look again even if nothing changes.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RESYNC_SECONDS):
                    await self._changed.wait()


class _Complaint:
    """Logs a lasting fault once, and its end."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._kind: object = None

    def make(self, error: Exception) -> None:
        kind = (type(error), getattr(error, "status", None))
        if kind != self._kind:
            log.warning("cannot %s: %s: %s", self._task, type(error).__name__, error)
        self._kind = kind

    def drop(self) -> None:
        if self._kind:
            log.info("can %s again", self._task)
        self._kind = None
