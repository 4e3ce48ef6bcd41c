"""Converts the protocol's dataclasses to and from lines of JSON, with the standard library only."""

from __future__ import annotations

import dataclasses
import functools
import json
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

_hints = functools.cache(functools.partial(get_type_hints, include_extras=True))


@dataclasses.dataclass(frozen=True)
class Otherwise:
    """An annotation that makes a `Literal` field read any unknown string as `fallback`."""

    fallback: str

    def read(self, literal: Any, value: Any) -> Any:
        """Returns `value`, or `fallback` if it is a string that the type `literal` does not list.

        This lets a process read an enum value that a later release has added.
        """
        is_unknown = isinstance(value, str) and value not in get_args(literal)
        return self.fallback if is_unknown else value

    def __get_pydantic_core_schema__(self, literal: Any, handler: Any) -> Any:
        """Makes pydantic, which the sidecar and the operator read with, apply the fallback too."""
        function = {"type": "no-info", "function": functools.partial(self.read, literal)}
        return {"type": "function-before", "function": function, "schema": handler(literal)}


def encode(message: object) -> bytes:
    """Returns a message as one line of JSON, with its newline."""
    return json.dumps(message, default=_fields, separators=(",", ":")).encode() + b"\n"


def _fields(message: Any) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.__dataclass_fields__}


def decode(kind: type[T], line: bytes) -> T:
    """Returns the message of class `kind` in a line of JSON. Unknown fields are ignored."""
    message: T = _build(kind, json.loads(line))
    return message


def _build(kind: Any, value: Any) -> Any:
    """Converts a parsed JSON value to the type `kind`, without validating it."""
    if value is None:
        return None
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        hints = _hints(kind)
        return kind(**{name: _build(hints[name], value[name]) for name in hints if name in value})
    arguments = get_args(kind)
    if get_origin(kind) is Annotated:
        return arguments[1].read(arguments[0], value)
    if get_origin(kind) is tuple:
        return tuple(_build(arguments[0], item) for item in value)
    if type(None) in arguments:
        return _build(arguments[0], value)
    return value
