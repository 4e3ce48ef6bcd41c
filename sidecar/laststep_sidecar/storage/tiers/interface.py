"""Defines what every tier provides."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from laststep_common.protocol.messages import File
from laststep_sidecar.storage.backends.interface import IsCancelled
from laststep_sidecar.storage.repository import Damage
from laststep_sidecar.storage.shards import Shard, ShardKey


class PeerError(OSError):
    """A peer cannot be reached, or has refused a request. The message names the peer."""


class Tier(Protocol):
    """A place that can hold copies of shards. Every method may raise `OSError`."""

    async def describe(self, key: ShardKey) -> Shard | None:
        """Returns the description of a shard if the tier has a whole copy, and otherwise `None`."""

    async def get(self, key: ShardKey, file: File, destination: BinaryIO) -> File | None:
        """Copies one of a shard's files into a new local file, and returns how many bytes came.

        The result has their checksum too, if the tier computes it on the way. It is `None` if the
        tier does not have the file.
        """

    async def put(self, shard: Shard, source: "Source", is_cancelled: IsCancelled) -> None:
        """Copies a whole shard from this pod into the tier. A partial copy never counts as one."""


class Source(Tier, Protocol):
    """A tier inside this pod, whose files can be opened."""

    def open(self, key: ShardKey, name: str) -> BinaryIO:
        """Opens one of a shard's files for reading."""

    async def damage_in(self, key: ShardKey, files: Iterable[File]) -> dict[File, Damage]:
        """Reads files of a shard, and returns what is wrong with those that have changed."""


@dataclass(frozen=True)
class Sender:
    """Identifies the pod that asks a peer to take a copy, so that a stale one is refused."""

    uid: str
    attempt: int
    """The number of the latest attempt that the pod knows of."""


class Host(Protocol):
    """What a sidecar does for its peers. The first two methods may be called from any thread."""

    def describe(self, key: ShardKey) -> Shard | None:
        """Returns the description of a shard that this pod holds, and otherwise `None`."""

    def open(self, key: ShardKey, name: str) -> BinaryIO:
        """Opens one of a held shard's files. Raises `FileNotFoundError` if there is none."""

    async def accept(self, shard: Shard, sender: Sender) -> None:
        """Fetches a shard from `sender` into this pod's memory, or raises `OSError`."""
