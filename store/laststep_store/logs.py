"""Sets up logging as lines of JSON, for the operator, the node agent and the sidecar."""

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar

from pythonjsonlogger.json import JsonFormatter

_fields: ContextVar[Callable[[], Mapping[str, object]]] = ContextVar("fields", default=dict)


def configure(*own_packages: str) -> None:
    """Logs JSON to standard error: from INFO up for these packages, from WARNING up for others."""
    handler = logging.StreamHandler()
    # It escapes control characters, so no text can forge a line or steer a terminal.
    handler.setFormatter(
        JsonFormatter(
            ["levelname", "name", "message"],
            rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
            timestamp="time",
        )
    )
    handler.addFilter(_add_fields)
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in own_packages:
        logging.getLogger(package).setLevel(logging.INFO)


def add_context_fields(fields: Callable[[], Mapping[str, object]]) -> None:
    """Adds the fields that `fields()` returns to each log line of the current asyncio task.

    Tasks that the current one starts inherit the fields. A field whose value is `None` is left out.
    """
    _fields.set(fields)


def _add_fields(record: logging.LogRecord) -> bool:
    for name, value in _fields.get()().items():
        if value is not None:
            record.__dict__.setdefault(name, value)
    return True
