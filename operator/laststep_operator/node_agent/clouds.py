"""Reads preemption and maintenance events from each cloud's metadata service.

To add a notice source, add an `EventSource` to a cloud's `event_sources`, or a cloud to `CLOUDS`. A
source that cannot be read must raise, because no answer is not the same as no event.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import aiohttp

from laststep_operator.api.notice_annotation import AZURE_LEAD_SECONDS, Entry
from laststep_operator.api.times import parse_http_time, parse_time

# GCP's `upcoming-maintenance` says this with the status of an outage.
_NO_MAINTENANCE = "no notifications have been received"


@dataclass(frozen=True)
class EventSource:
    """A cloud metadata endpoint that the node agent polls, such as that for spot interruptions."""

    name: str
    """The name that starts the text of each of this source's entries in the Node's annotation."""
    read: Callable[[], Awaitable[list[Entry]]]
    """Returns the source's current events, or raises if the metadata service does not answer."""
    interval_seconds: float


class Metadata:
    """An HTTP client of a cloud's metadata service."""

    def __init__(self, session: aiohttp.ClientSession, endpoint: str) -> None:
        self._session = session
        self._endpoint = endpoint.rstrip("/")

    async def ask(
        self, method: str, path: str, headers: dict[str, str], timeout_seconds: float = 5
    ) -> str:
        """Sends one request to the metadata service, and returns the response's text.

        It raises for any HTTP status but 200, with one exception: GCP answers 503 when no
        maintenance is planned, and that is returned as an empty text.
        """
        async with self._session.request(
            method,
            self._endpoint + path,
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=timeout_seconds),
            allow_redirects=False,
        ) as response:
            text = (await response.text(errors="replace")).strip()
            if response.status == HTTPStatus.SERVICE_UNAVAILABLE and _NO_MAINTENANCE in text:
                return ""
            response.raise_for_status()
            if response.status != HTTPStatus.OK:
                raise ValueError(f"{path} answered {response.status}")
            return text

    async def get_if_present(self, path: str, headers: dict[str, str]) -> str | None:
        """Returns the text of a metadata item, or `None` if the item does not exist."""
        try:
            return await self.ask("GET", path, headers)
        except aiohttp.ClientResponseError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise


class Aws:
    """Reads the EC2 instance metadata service, with IMDSv2 tokens."""

    ENDPOINT = "http://169.254.169.254"

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._token: str | None = None

    def event_sources(self) -> list[EventSource]:
        """Returns AWS's sources of events: spot interruptions, rebalancing and maintenance."""
        return [
            EventSource("AWS spot", self._spot, 2),
            EventSource("AWS rebalance", self._rebalance, 5),
            EventSource("AWS maintenance", self._maintenance, 30),
        ]

    async def _spot(self) -> list[Entry]:
        text = await self._get("spot/instance-action")
        if text is None:
            return []
        # That the item exists is the notice, whatever it holds.
        time = parse_time(_fields(text).get("time"))
        return [Entry("interruption", deadline=time, lead_seconds=120)]

    async def _rebalance(self) -> list[Entry]:
        text = await self._get("events/recommendations/rebalance")
        return [] if text is None else [Entry("recommendation", hint=True)]

    async def _maintenance(self) -> list[Entry]:
        events = json.loads(await self._get("events/maintenance/scheduled") or "[]")
        entries = []
        for event in events:
            if event["State"] not in ("completed", "canceled"):
                # It may be weeks away, so without a time it is no reason to leave now.
                time = parse_http_time(event.get("NotBefore"))
                entries.append(Entry(event["Code"], hint=time is None, deadline=time))
        return entries

    async def _get(self, item: str) -> str | None:
        """Returns a metadata item or `None`, after getting a new token if that is needed."""
        path = f"/latest/meta-data/{item}"
        if self._token:
            try:
                return await self._metadata.get_if_present(path, self._headers())
            except aiohttp.ClientResponseError as error:
                if error.status != HTTPStatus.UNAUTHORIZED:
                    raise
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        self._token = await self._metadata.ask("PUT", "/latest/api/token", lifetime)
        return await self._metadata.get_if_present(path, self._headers())

    def _headers(self) -> dict[str, str]:
        return {"X-aws-ec2-metadata-token": self._token or ""}


class Gcp:
    """Reads the Compute Engine metadata server."""

    ENDPOINT = "http://metadata.google.internal"

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata

    def event_sources(self) -> list[EventSource]:
        """Returns GCP's event sources: preemption, host maintenance and upcoming maintenance."""
        return [
            EventSource("GCP spot", self._preempted, 0.5),
            EventSource("GCP host", self._maintenance, 2),
            EventSource("GCP upcoming", self._upcoming, 30),
        ]

    async def _preempted(self) -> list[Entry]:
        text = await self._metadata.ask("GET", *self._request("preempted"))
        return [Entry("preemption", lead_seconds=30)] if text == "TRUE" else []

    async def _maintenance(self) -> list[Entry]:
        # A machine survives MIGRATE_ON_HOST_MAINTENANCE.
        text = await self._metadata.ask("GET", *self._request("maintenance-event"))
        ends = text == "TERMINATE_ON_HOST_MAINTENANCE"
        return [Entry("maintenance", lead_seconds=3600)] if ends else []

    async def _upcoming(self) -> list[Entry]:
        # Only a hint: if the machine is to stop, `maintenance-event` will say so.
        text = await self._metadata.get_if_present(*self._request("upcoming-maintenance?alt=json"))
        fields = _fields(text or "")
        start = parse_time(fields.get("window_start_time") or fields.get("windowStartTime"))
        return [] if start is None else [Entry("maintenance", hint=True, deadline=start)]

    @staticmethod
    def _request(item: str) -> tuple[str, dict[str, str]]:
        return f"/computeMetadata/v1/instance/{item}", {"Metadata-Flavor": "Google"}


class Azure:
    """Reads Scheduled Events from the Azure instance metadata service."""

    ENDPOINT = "http://169.254.169.254"

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._machine = ""
        self._events_enabled = False

    def event_sources(self) -> list[EventSource]:
        """Returns Azure's one source of events, which is this machine's Scheduled Events."""
        return [EventSource("Azure", self._events, 1)]

    async def _events(self) -> list[Entry]:
        # Events name the machine, not the Node, and those of its neighbours come too.
        self._machine = self._machine or await self._get(
            "instance/compute/name?api-version=2021-02-01&format=text", 5
        )
        # The first request enables Scheduled Events, which can take two minutes.
        timeout_seconds, self._events_enabled = 5 if self._events_enabled else 130, False
        text = await self._get("scheduledevents?api-version=2020-07-01", timeout_seconds)
        self._events_enabled = True
        return [
            Entry(
                event["EventType"],
                deadline=parse_http_time(event.get("NotBefore")),
                lead_seconds=AZURE_LEAD_SECONDS[
                    "Preempt" if event["EventStatus"] == "Started" else event["EventType"]
                ],
            )
            for event in json.loads(text)["Events"]
            if event["EventType"] in AZURE_LEAD_SECONDS
            and self._machine.lower() in map(str.lower, event["Resources"])
        ]

    async def _get(self, item: str, timeout_seconds: float) -> str:
        headers = {"Metadata": "true"}
        return await self._metadata.ask("GET", f"/metadata/{item}", headers, timeout_seconds)


CLOUDS: dict[str, type[Aws | Gcp | Azure]] = {"aws": Aws, "gcp": Gcp, "azure": Azure}


def _fields(text: str) -> dict[str, Any]:
    """Returns the JSON object in a text, or an empty one if the text holds none."""
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
