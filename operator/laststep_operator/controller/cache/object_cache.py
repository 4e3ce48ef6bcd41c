"""Caches each Kubernetes object of one kind as a view: a parsed copy of the fields that matter.

Watch events, lists and the answers to the operator's own writes all update the cache, in any order.
The higher resource version wins, so an object never goes back to an earlier state.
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
"""The namespace and the name of an object. A Node's namespace is the empty string."""

# A deletion is remembered for longer than any outdated answer can be under way.
_TOMBSTONE_SECONDS = 600.0


def name_of(body: Mapping[str, Any]) -> Name:
    """Returns the namespace and the name of a Kubernetes object."""
    return body["metadata"].get("namespace", ""), body["metadata"]["name"]


def version_of(body: Mapping[str, Any]) -> int:
    """Returns the resource version of a Kubernetes object or list."""
    return int(body["metadata"]["resourceVersion"])


@dataclass(frozen=True, slots=True)
class Entry(Generic[View]):
    """One cached Kubernetes object: its parsed form, its UID and its resource version."""

    uid: str
    version: int
    view: View | None
    """The parsed form of the object, or `None` if the object could not be parsed."""


class ObjectCache(Generic[View]):
    """Holds each Kubernetes object of one kind in parsed form, and reports each change."""

    def __init__(
        self,
        convert: Callable[[Mapping[str, Any], View | None], View],
        on_change: Callable[[View | None, View | None], None],
    ) -> None:
        """Creates an empty cache.

        `convert` makes an object's parsed form, or view, from its JSON and its previous view.
        `on_change` is called with the old and the new view, either of which is `None` if there is
        none.
        """
        self._convert = convert
        self._on_change = on_change
        self._entries: dict[Name, Entry[View]] = {}
        self._tombstones: OrderedDict[Name, tuple[int, float]] = OrderedDict()
        """The resource version and the time at which each recently deleted object went."""
        self._listed_versions: dict[str, int] = {}
        """The resource version of the last complete list of each namespace, or of all under ""."""

    def entry(self, name: Name) -> Entry[View] | None:
        """Returns an object's cached UID, resource version and parsed form, or `None` if unknown.

        Unlike `get`, it also finds an object that could not be parsed.
        """
        return self._entries.get(name)

    def get(self, name: Name) -> View | None:
        """Returns an object in parsed form, or `None` if the object is unknown or unreadable."""
        entry = self._entries.get(name)
        return entry.view if entry else None

    def __iter__(self) -> Iterator[View]:
        return iter([entry.view for entry in self._entries.values() if entry.view is not None])

    def put(self, body: Mapping[str, Any]) -> None:
        """Adds or updates an object, unless the cache knows of a later state or of its deletion."""
        name, version, uid = name_of(body), version_of(body), body["metadata"]["uid"]
        old = self._entries.get(name)
        deleted_at, _ = self._tombstones.get(name, (0, 0.0))
        listed_at = self._listed_versions.get(name[0]) or self._listed_versions.get("", 0)
        if version <= max(old.version if old else 0, deleted_at, listed_at):
            return
        try:
            view = self._convert(body, old.view if old and old.uid == uid else None)
        except Exception as error:  # One odd object must not end the watch of all.
            log.warning("cannot read %s: %.500r", "/".join(filter(None, name)), error)
            view = None
        self._entries[name] = Entry(uid, version, view)
        if view != (old_view := old.view if old else None):
            self._on_change(old_view, view)

    def deleted(self, body: Mapping[str, Any]) -> None:
        """Removes an object whose deletion a watch has reported."""
        self._remove(name_of(body), version_of(body))

    def forget(self, name: Name, uid: str) -> None:
        """Removes the object with this UID, after the API server has answered that it is gone."""
        if (entry := self._entries.get(name)) and entry.uid == uid:
            self._remove(name, entry.version)

    def listed(self, names: set[Name], version: int, namespace: str = "") -> None:
        """Removes the objects that a complete list at resource version `version` did not contain.

        The caller must have `put` each of `names` before. If `namespace` is given, the list covers
        only that namespace.
        """
        self._listed_versions[namespace] = max(self._listed_versions.get(namespace, 0), version)
        for name in self._entries.keys() - names:
            if namespace in ("", name[0]):
                self._remove(name, version)

    def _remove(self, name: Name, version: int) -> None:
        """Records an object's deletion at `version`, and drops its entry unless that is newer."""
        now = time.monotonic()
        deleted_at, _ = self._tombstones.pop(name, (0, 0.0))
        self._tombstones[name] = max(version, deleted_at), now
        while next(iter(self._tombstones.values()))[1] < now - _TOMBSTONE_SECONDS:
            self._tombstones.popitem(last=False)
        if (old := self._entries.get(name)) and old.version <= version:
            del self._entries[name]
            self._on_change(old.view, None)
