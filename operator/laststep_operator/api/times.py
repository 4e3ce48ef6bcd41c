"""Parses the times that Kubernetes and the clouds write into seconds since the epoch."""

from datetime import datetime
from email.utils import parsedate_to_datetime


def parse_time(text: object) -> float | None:
    """Parses an RFC 3339 time. Returns None if the text is malformed or has no time zone."""
    try:
        time = datetime.fromisoformat(str(text))
    except ValueError:
        return None
    return time.timestamp() if time.tzinfo else None


def parse_http_time(text: object) -> float | None:
    """Parses a time such as `Mon, 19 Sep 2016 18:29:47 GMT`, with or without the day's name.

    Returns None if the text is malformed or has no time zone.
    """
    try:
        time = parsedate_to_datetime(str(text))
    except ValueError:
        return None
    return time.timestamp() if time.tzinfo else None
