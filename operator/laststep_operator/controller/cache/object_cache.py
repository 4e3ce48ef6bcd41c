"""Small views of one kind of object.

Watch events, lists and the answers to our own writes all feed it, in any order. The resource
version decides between them, so it never goes back in time.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

log = logging.getLogger(__name__)

View = TypeVar("View")
Name = tuple[str, str]
"""Namespace and name."""

# Longer than any answer can be under way.
_TOMBSTONE_SECONDS = 600.0


def name_of(body: Mapping[str, Any]) -> Name:
    return body["metadata"].get("namespace", ""), body["metadata"]["name"]


def version_of(body: Mapping[str, Any]) -> int:
    return int(body["metadata"]["resourceVersion"])


@dataclass(frozen=True, slots=True)
class Entry(Generic[View]):
    uid: str
    version: int
    view: View | None
    """`None` for an object that could not be read."""


class ObjectCache(Generic[View]):
    def __init__(
        self,
        convert: Callable[[Mapping[str, Any], View | None], View],
        changed: Callable[[View | None, View | None], None],
    ) -> None:
        """`convert` also gets the object's previous view; `changed` gets the old and the new."""
        self._convert = convert
        self._changed = changed
        self._entries: dict[Name, Entry[View]] = {}
        self._tombstones: OrderedDict[Name, tuple[int, float]] = OrderedDict()
        self._listed_versions: dict[str, int] = {}

    def entry(self, name: Name) -> Entry[View] | None:
        return self._entries.get(name)

    def get(self, name: Name) -> View | None:
        entry = self._entries.get(name)
        return entry.view if entry else None

    def __iter__(self) -> Iterator[View]:
        return iter([entry.view for entry in self._entries.values() if entry.view is not None])

    def put(self, body: Mapping[str, Any]) -> None:
        name, version, uid = name_of(body), version_of(body), body["metadata"]["uid"]
        old = self._entries.get(name)
        buried_at, _ = self._tombstones.get(name, (0, 0.0))
        listed_at = self._listed_versions.get(name[0]) or self._listed_versions.get("", 0)
        if version <= max(old.version if old else 0, buried_at, listed_at):
            return
        try:
            view = self._convert(body, old.view if old and old.uid == uid else None)
        except Exception as error:  # One odd object must not end the watch of all.
            log.warning("cannot read %s: %.500r", "/".join(filter(None, name)), error)
            view = None
        self._entries[name] = Entry(uid, version, view)
        if view != (old_view := old.view if old else None):
            self._changed(old_view, view)

    def deleted(self, body: Mapping[str, Any]) -> None:
        self._bury(name_of(body), version_of(body))

    def forget(self, name: Name, uid: str) -> None:
        """The API server has said that this object is gone."""
        if (entry := self._entries.get(name)) and entry.uid == uid:
            self._bury(name, entry.version)

    def listed(self, names: set[Name], version: int, namespace: str = "") -> None:
        """These were all the objects (of that namespace) at that version. Each has been `put`."""
        self._listed_versions[namespace] = max(self._listed_versions.get(namespace, 0), version)
        for name in self._entries.keys() - names:
            if namespace in ("", name[0]):
                self._bury(name, version)

    def _bury(self, name: Name, version: int) -> None:
        now = time.monotonic()
        buried_at, _ = self._tombstones.pop(name, (0, 0.0))
        self._tombstones[name] = max(version, buried_at), now
        while next(iter(self._tombstones.values()))[1] < now - _TOMBSTONE_SECONDS:
            self._tombstones.popitem(last=False)
        if (old := self._entries.get(name)) and old.version <= version:
            del self._entries[name]
            self._changed(old.view, None)
