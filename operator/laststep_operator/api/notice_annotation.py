"""The Node annotation through which people and the node agent raise notices.

A person writes `[notice|hint] [TIME|DURATION] [any words]`. The agent adds entries of the same
form, each inside `[agent: ...]`, so that neither can hide or withdraw what the other said.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from laststep_operator.api import values
from laststep_operator.api.times import parse_time

NOTICE_ANNOTATION = "laststep.dev/notice"

HORIZON_SECONDS = 3600.0
"""An event that is further off is not acted on yet. No cloud's own last warning comes earlier."""

AZURE_LEAD_SECONDS = {"Preempt": 30.0, "Terminate": 300.0, "Redeploy": 600.0, "Reboot": 900.0}
"""The events that end a machine. A Freeze only pauses it."""

_AGENT_ENTRY = re.compile(r" ?\[agent: ([^\[\]]*)\]")
_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d(?::?\d\d)?)"
_ENTRY = re.compile(
    rf"[\s'\"]*(?:(?P<kind>hint|notice)\b[\s,:=]*)?(?P<when>{_TIME}|[0-9][0-9.a-z]*)?(?P<text>.*)",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Entry:
    text: str = ""
    hint: bool = False
    deadline: float | None = None
    lead_seconds: float | None = None

    def __str__(self) -> str:
        words = ["hint" if self.hint else "notice"]
        if self.deadline is not None:
            words.append(datetime.fromtimestamp(self.deadline, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"))
        elif self.lead_seconds:
            words.append(f"{self.lead_seconds:g}s")
        return " ".join([*words, re.sub(r"[^\w .-]", "", self.text)[:100]])


def parse_entry(text: str) -> Entry:
    """Never fails: whoever garbled the value still meant that the node is going."""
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
    return [parse_entry(text) for text in _AGENT_ENTRY.findall(value or "")]


def personal_part(value: str | None) -> str | None:
    """What someone other than the agent wrote, if anyone did."""
    if value is None:
        return None
    rest, removed = _AGENT_ENTRY.subn("", value)
    return None if removed and not rest.strip() else rest


def with_agent_entries(value: str | None, entries: Iterable[Entry]) -> str | None:
    """The annotation with the agent's entries replaced. None removes it."""
    own = sorted({f"[agent: {entry}]" for entry in entries})
    personal = personal_part(value)
    if not own:
        return personal
    if personal is None:
        return " ".join(own)
    return " ".join([personal if personal.strip() else "notice", *own])
