"""Formats objects and ages as kubectl prints them."""

import json
import sys
from datetime import datetime
from typing import Any

import yaml


def print_data(data: object, form: str) -> None:
    """Prints data as JSON if `form` is `json`, and else as YAML. Both escape control characters."""
    if form == "json":
        print(json.dumps(data, indent=2), flush=True)
    else:
        yaml.dump(data, sys.stdout, yaml.CSafeDumper, sort_keys=False, explicit_start=True)
        sys.stdout.flush()


def without_managed_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Removes an object's `metadata.managedFields` in place, and returns the object."""
    body["metadata"].pop("managedFields", None)
    return body


def seconds_since(time: str | datetime, now: float) -> float:
    """Returns the seconds from an RFC 3339 text or a datetime until the epoch time `now`."""
    return now - (datetime.fromisoformat(time) if isinstance(time, str) else time).timestamp()


def age(seconds: float) -> str:
    """Formats a number of seconds as a short age, such as `90s`, `5m` or `3d`."""
    seconds = max(int(seconds), 0)
    for unit, size, least in ("d", 86_400, 2), ("h", 3600, 3), ("m", 60, 2):
        if seconds >= least * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
