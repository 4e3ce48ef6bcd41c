"""The store interface. `memory.MemoryStore` and `etcd.EtcdStore` implement it.

Losing a race is a result (`False`). Not reaching the store is an exception, and says nothing about
whether a write took effect, so every write must be safe to repeat.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

MAX_VALUE_BYTES = 1 << 20
MAX_OPERATIONS = 128


class StoreUnavailable(Exception):
    """The store did not answer, or refused for now: no leader, no space, no valid credential."""


@dataclass(frozen=True)
class Put:
    key: str
    value: bytes
    lease: int | None = None


@dataclass(frozen=True)
class Delete:
    key: str
    prefix: bool = False


Write = Put | Delete

Guards = Mapping[str, bytes | None]
"""The value that each key must hold; `None` for a key that must be absent.

Values rather than revisions, since a wiped or restored store hands out old revisions again.
"""


@dataclass(frozen=True)
class Snapshot:
    """All keys under the watched prefix. It replaces whatever was known."""

    values: Mapping[str, bytes] = field(default_factory=dict)
    revision: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Changes:
    """One or more whole transactions, in order. `None` is a deletion."""

    values: Mapping[str, bytes | None]
    revision: int = field(default=0, compare=False)
    superseded: Sequence[tuple[str, int]] = field(default=(), compare=False)
    """The key and the value's length of each write that a later one in `values` has replaced."""


@dataclass(frozen=True)
class Outage:
    """The watch has lost the store. What is known may be stale until the next `Snapshot`."""

    cause: str


Update = Snapshot | Changes | Outage


class Store(Protocol):
    async def read(self, prefix: str) -> dict[str, bytes]:
        """All keys under a prefix, as of one moment."""

    async def transact(self, guards: Guards, writes: Sequence[Write]) -> bool:
        """Apply all writes at once if all guards hold, and none otherwise."""

    def watch(self, prefix: str) -> AsyncGenerator[Update]:
        """A `Snapshot`, then `Changes`, for ever. It never raises: it reconnects by itself."""

    async def grant(self, seconds: int) -> int:
        """A new lease. Keys put under it vanish when it lapses."""

    async def renew(self, lease: int) -> bool:
        """Restart a lease's time. `False` if it has lapsed."""
