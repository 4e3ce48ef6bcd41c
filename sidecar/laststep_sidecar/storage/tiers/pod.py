"""Bundles the tiers that one sidecar can reach, apart from the job's storage."""

from collections.abc import Callable
from dataclasses import dataclass

from laststep_sidecar.storage.tiers.interface import Sender, Tier
from laststep_sidecar.storage.tiers.local import LocalTier
from laststep_store.schema.records import Peer


@dataclass(frozen=True)
class PodTiers:
    """A pod's own memory and disk, and the way to its peers."""

    memory: LocalTier | None
    disk: LocalTier
    connect: Callable[[Peer, Sender], Tier]

    @property
    def local(self) -> list[LocalTier]:
        """The tiers inside the pod, fastest first."""
        return [self.memory, self.disk] if self.memory else [self.disk]
