"""Times as Kubernetes and the clouds write them, in seconds since the epoch."""

from datetime import datetime
from email.utils import parsedate_to_datetime


def parse_time(text: object) -> float | None:
    """An RFC 3339 time. One without a zone is ambiguous, and counts as none."""
    try:
        time = datetime.fromisoformat(str(text))
    except ValueError:
        return None
    return time.timestamp() if time.tzinfo else None


def parse_http_time(text: object) -> float | None:
    """A time such as `Mon, 19 Sep 2016 18:29:47 GMT`, with or without the day's name."""
    try:
        time = parsedate_to_datetime(str(text))
    except ValueError:
        return None
    return time.timestamp() if time.tzinfo else None
