"""Formats simulation events as the lines that `--trace` prints."""

import json

from laststep_store.schema import keys
from tests.simulation.scenario import JOB

# These events are left out, since they repeat the line for a `stored` event.
_DERIVED = ("attempt", "rounds", "ledger", "tally", "pulse", "peers", "reached")
_NOISE = ("policy", "step_seconds", "beat", "port", "files", "seconds", "time", "timestamp", "uuid")
_NOISE += ("origin", "listener", "memory", "key", "host")


def lines(event, what):
    """Returns the trace lines for an event, whose arguments are `what`."""
    if event in _DERIVED:
        return []
    if event == "stored":
        writer, _, changes = what
        return [
            f"{writer or 'store'} {_change(key.removeprefix(JOB.prefix), value)}"
            for key, value in changes.items()
        ]
    if event == "status":
        status = what[1]
        return [f"status {status.phase}, attempt {status.attempts}: {status.message}"]
    if event == "store_reset":
        names = [key.removeprefix(JOB.prefix) for key in what[0]]
        shown = (n for n in names if n.startswith((keys.CONTROL, keys.TOKEN, keys.COMMITS)))
        return ["the store is reset", *(f"  {_change(n, what[0][JOB.prefix + n])}" for n in shown)]
    if event == "dropping":
        return [f"dropping {what[0]} {what[2]}"]
    if event == "attempt_ended":
        return [f"ATTEMPT {what[0].attempt} ENDED as {what[0].cause}: {what[0].message}"]
    return [" ".join([event.upper() if event == "fault" else event, *map(_word, what)])]


def _change(name, value):
    if value is None:
        return f"deletes {name}"
    text = value.decode()
    return f"puts {name} {_brief(json.loads(text)) if text.startswith('{') else text}"


def _brief(value):
    """Formats a JSON value on one line, without the fields that only add noise."""
    if isinstance(value, dict):
        shown_keys = (k for k in value if k not in _NOISE and not k.endswith("checksum"))
        return "{" + " ".join(f"{key}={_brief(value[key])}" for key in shown_keys) + "}"
    if isinstance(value, list):
        return "[" + " ".join(map(_brief, value)) + "]"
    return _word(value)


def _word(value):
    """Formats one value briefly."""
    if isinstance(value, float):
        return f"{value:.2f}"
    if isinstance(value, bytes):
        return repr(value) if len(value) < 30 else f"({len(value)} bytes)"
    if isinstance(value, str) and value.startswith("step-") and " " not in value:
        return value[:23]
    return _word(value.name) if hasattr(value, "marked_at") else str(value)
