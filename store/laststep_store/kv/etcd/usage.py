"""Counts how much of the store each namespace uses, from the updates of a watch over all keys.

etcd has one quota for all its users. It is spent on the keys that exist and on their old
revisions, so each namespace has a share of the stored bytes and a share of the recent writes.
"""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

from laststep_store.kv.interface import Changes, Snapshot, Update
from laststep_store.schema import keys

DEFAULT_QUOTA_BYTES = 2 << 30
# What etcd's index, its revision record and a lease add to a key, rounded up.
OVERHEAD_BYTES = 256


@dataclass(frozen=True)
class Share:
    """The limits on how many bytes one namespace may store, and write per `window_seconds`."""

    stored_bytes: int
    written_bytes: int
    window_seconds: float

    @classmethod
    def of_quota(cls, quota_bytes: int, window_seconds: float) -> "Share":
        """Returns one namespace's limits, as fractions of etcd's storage quota.

        The fractions leave room for other namespaces even if etcd's database file is fragmented.
        """
        return cls(quota_bytes // 8, quota_bytes // 4, window_seconds)


@dataclass(frozen=True)
class _Interval:
    """The bytes that each namespace wrote between two calls of `Usage.advance`."""

    start: float
    end: float
    written: Counter[str]


class Usage:
    """Counts the bytes that each namespace stores and writes in etcd. The caller gives the time."""

    def __init__(self) -> None:
        self.revision = 0
        """The store's revision at the last update."""
        self.stored: Counter[str] = Counter()
        """The bytes that each namespace has in the store."""
        self.total_written = 0
        """The bytes that all namespaces have written since the count began."""
        self._sizes: dict[str, dict[str, int]] = {}
        self._intervals: deque[_Interval] = deque()
        self._time: float | None = None
        self._written: Counter[str] = Counter()

    def apply(self, update: Update) -> None:
        """Counts one update from the watch over all keys."""
        if isinstance(update, Snapshot):
            self.revision = update.revision
            self._sizes.clear()
            self.stored.clear()
            for key, value in update.values.items():
                self._store(key, value)
        elif isinstance(update, Changes):
            self.revision = update.revision
            for key, change in update.values.items():
                self._store(key, change)
                self._write(key, len(change or b""))
            for key, length in update.superseded:
                self._write(key, length)

    def advance(self, time: float, window_seconds: float) -> Counter[str]:
        """Returns the bytes that each namespace wrote in the window that ends at `time`.

        The writes since the previous call count as spread evenly between the two times. Those
        before the first call have no known time, and do not count.
        """
        if self._time is None or time > self._time:
            if self._time is not None:
                self._intervals.append(_Interval(self._time, time, self._written))
            self._time, self._written = time, Counter()
        start = time - window_seconds
        while self._intervals and self._intervals[0].end <= start:
            self._intervals.popleft()
        written: Counter[str] = Counter()
        for interval in self._intervals:
            part = min(1.0, (interval.end - start) / (interval.end - interval.start))
            for namespace, count in interval.written.items():
                written[namespace] += int(part * count)
        return written

    def sizes(self, namespace: str) -> Mapping[str, int]:
        """Returns the size in bytes of each of a namespace's keys, with its value and overhead."""
        return self._sizes.get(namespace, {})

    @property
    def key_count(self) -> int:
        """Returns how many keys all namespaces have together."""
        return sum(map(len, self._sizes.values()))

    def _store(self, key: str, value: bytes | None) -> None:
        namespace = _namespace_of(key)
        sizes = self._sizes.setdefault(namespace, {})
        self.stored[namespace] -= sizes.pop(key, 0)
        if value is not None:
            sizes[key] = _cost(key, len(value))
            self.stored[namespace] += sizes[key]
        if not sizes:
            del self._sizes[namespace], self.stored[namespace]

    def _write(self, key: str, length: int) -> None:
        cost = _cost(key, length)
        self._written[_namespace_of(key)] += cost
        self.total_written += cost


def _namespace_of(key: str) -> str:
    return key.removeprefix(keys.ROOT).partition("/")[0]


def _cost(key: str, value_length: int) -> int:
    return len(key.encode(errors="surrogateescape")) + value_length + OVERHEAD_BYTES
