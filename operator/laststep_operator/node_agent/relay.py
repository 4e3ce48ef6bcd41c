"""Copies the events of the cloud's metadata service to the Node's notice annotation."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from laststep_common.log_once import LogOnce
from laststep_operator.api.notice_annotation import Entry, agent_entries, with_agent_entries
from laststep_operator.node_agent.clouds import EventSource

Edit = Callable[[str | None], str | None]
"""A function from the annotation's current value to its wanted value. `None` means absent."""

_RESYNC_SECONDS = 60
_RETRY_SECONDS = 1

log = logging.getLogger(__name__)


def updated(value: str | None, answers: Mapping[str, Sequence[Entry]]) -> str | None:
    """Returns the Node's notice annotation `value`, updated with the cloud's latest events.

    `answers` maps the name of each `EventSource` that has been polled to its current events. The
    annotation's entries from all other sources are kept, so that a restart of the node agent
    withdraws no notice.
    """
    answered = tuple(f"{source} " for source in answers)
    kept = [entry for entry in agent_entries(value) if not entry.text.startswith(answered)]
    fresh = [
        replace(entry, text=f"{source} {entry.text}")
        for source, entries in answers.items()
        for entry in entries
    ]
    return with_agent_entries(value, kept + fresh)


class Relay:
    """Polls the cloud's metadata service, and writes its events to the Node's notice annotation."""

    def __init__(
        self, sources: Sequence[EventSource], edit_annotation: Callable[[Edit], None]
    ) -> None:
        self._sources = sources
        self._edit_annotation = edit_annotation
        self._answers: dict[str, list[Entry]] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Copies the cloud's events to the Node's annotation until it is cancelled.

        Each `EventSource` is polled in a task of its own, so that none delays another.
        """
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._publish())
            for source in self._sources:
                tasks.create_task(self._poll(source))

    async def _poll(self, source: EventSource) -> None:
        log_once = LogOnce(log)
        while True:
            try:
                entries = await source.read()
            except Exception as error:
                _log_failure(log_once, f"read {source.name}", error)
            else:
                if log_once.reset():
                    log.info("can read %s again", source.name)
                if entries != self._answers.get(source.name):
                    log.info("%s: %s", source.name, ", ".join(map(str, entries)) or "no events")
                    self._answers = {**self._answers, source.name: entries}
                    self._changed.set()
            await asyncio.sleep(source.interval_seconds)

    async def _publish(self) -> None:
        """Writes the Node's notice annotation when the cloud's events change, and every minute."""
        log_once = LogOnce(log)
        while True:
            self._changed.clear()
            try:
                await asyncio.to_thread(self._edit_annotation, lambda v: updated(v, self._answers))
            except Exception as error:
                _log_failure(log_once, "annotate the node", error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if log_once.reset():
                log.info("can annotate the node again")
            # Someone may overwrite the annotation, so look again even if nothing changes.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RESYNC_SECONDS):
                    await self._changed.wait()


def _log_failure(log_once: LogOnce, task: str, error: Exception) -> None:
    """Logs that a task has failed, unless its previous try failed in the same way."""
    kind = type(error).__name__, getattr(error, "status", None)
    log_once.reset(keep=[kind])
    log_once.warning(kind, "cannot %s: %s: %s", task, type(error).__name__, error)
