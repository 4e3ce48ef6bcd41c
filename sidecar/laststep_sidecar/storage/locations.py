"""Chooses the storage back end for a checkpoint path, and opens a pod's other tiers."""

import functools
from pathlib import Path

from laststep_sidecar.storage.backends import parallel
from laststep_sidecar.storage.backends.memory_folder import MemoryFolder
from laststep_sidecar.storage.backends.pod_folder import DiskFolder
from laststep_sidecar.storage.backends.volume import Volume
from laststep_sidecar.storage.repository import Repository
from laststep_sidecar.storage.tiers.local import LocalTier
from laststep_sidecar.storage.tiers.peer import PeerTier
from laststep_sidecar.storage.tiers.pod import PodTiers
from laststep_store.schema.records import in_object_storage

_MANY_AT_ONCE = functools.partial(parallel.each, at_once=parallel.REQUESTS_AT_ONCE)


def open_repository(path: str) -> Repository:
    """Returns the repository at a path, which is an absolute folder or a bucket's URL."""
    if not in_object_storage(path):
        return Repository(Volume(Path(path)), parallel.each, _MANY_AT_ONCE)
    # Imported late, so that sidecars that use a volume do not load obstore.
    from laststep_sidecar.storage.backends.bucket import Bucket

    return Repository(Bucket(path), parallel.each, _MANY_AT_ONCE, is_mounted=False)


def open_pod_tiers(staging: str, memory: str | None) -> PodTiers:
    """Returns a pod's tiers, given the folders of its staging directory and of its memory tier."""
    return PodTiers(
        LocalTier(MemoryFolder(Path(memory)), _MANY_AT_ONCE) if memory else None,
        LocalTier(DiskFolder(Path(staging)), _MANY_AT_ONCE),
        PeerTier,
    )
