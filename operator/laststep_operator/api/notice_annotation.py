"""Reads and writes the Node annotation through which people and the node agent raise notices.

A person writes `[notice|hint] [TIME|DURATION] [any words]`. The agent adds entries of the same
form, each inside `[agent: ...]`, so that neither can hide or withdraw what the other wrote.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from laststep_operator.api import values
from laststep_operator.api.times import parse_time

NOTICE_ANNOTATION = "laststep.dev/notice"

HORIZON_SECONDS = 3600.0
"""A cloud event that is more than this many seconds away is not acted on yet.

No cloud gives its last warning earlier.
"""

AZURE_LEAD_SECONDS = {"Preempt": 30.0, "Terminate": 300.0, "Redeploy": 600.0, "Reboot": 900.0}
"""The notice that Azure gives for each kind of scheduled event that ends a machine.

A Freeze is missing because it only pauses the machine.
"""

_AGENT_ENTRY = re.compile(r" ?\[agent: ([^\[\]]*)\]")
_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d(?::?\d\d)?)"
_ENTRY = re.compile(
    rf"[\s'\"]*(?:(?P<kind>hint|notice)\b[\s,:=]*)?(?P<when>{_TIME}|[0-9][0-9.a-z]*)?(?P<text>.*)",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Entry:
    """One notice or hint in a Node's notice annotation. `str()` gives its written form."""

    text: str = ""
    """Free words that describe the event."""
    hint: bool = False
    """Whether this is only an early warning, rather than a preemption notice."""
    deadline: float | None = None
    """When the node goes away, in seconds since the epoch, if the entry gives a time."""
    lead_seconds: float | None = None
    """How many seconds the node has left, if the entry gives a duration."""

    def __str__(self) -> str:
        words = ["hint" if self.hint else "notice"]
        if self.deadline is not None:
            words.append(datetime.fromtimestamp(self.deadline, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"))
        elif self.lead_seconds:
            words.append(f"{self.lead_seconds:g}s")
        return " ".join([*words, re.sub(r"[^\w .-]", "", self.text)[:100]])


def parse_entry(text: str) -> Entry:
    """Parses one entry of a Node's notice annotation.

    Any text is accepted, because whoever garbled the value still meant that the node is going away.
    """
    match = _ENTRY.fullmatch(text)
    assert match is not None
    when = match["when"] or ""
    return Entry(
        text=match["text"].strip(),
        hint=(match["kind"] or "").lower() == "hint",
        deadline=parse_time(when.upper()),
        lead_seconds=values.seconds(when.lower()) if values.is_duration(when.lower()) else None,
    )


def agent_entries(value: str | None) -> list[Entry]:
    """Returns the entries that the node agent wrote in a Node's notice annotation."""
    return [parse_entry(text) for text in _AGENT_ENTRY.findall(value or "")]


def personal_part(value: str | None) -> str | None:
    """Returns the text that a person wrote in a Node's notice annotation, or None if there is none.

    That is the annotation's `value` without the node agent's `[agent: ...]` entries.
    """
    if value is None:
        return None
    rest, removed = _AGENT_ENTRY.subn("", value)
    return None if removed and not rest.strip() else rest


def with_agent_entries(value: str | None, entries: Iterable[Entry]) -> str | None:
    """Returns a Node's notice annotation with the node agent's entries replaced by `entries`.

    `value` is the annotation's current text. The result is None if nothing is left in it, and the
    annotation should then be removed.
    """
    own = sorted({f"[agent: {entry}]" for entry in entries})
    personal = personal_part(value)
    if not own:
        return personal
    if personal is None:
        return " ".join(own)
    return " ".join([personal if personal.strip() else "notice", *own])
