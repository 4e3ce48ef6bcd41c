"""Chooses the storage back end for a checkpoint path."""

from pathlib import Path

from laststep_common.formats.shared_memory import POD_FOLDER
from laststep_common.protocol.messages import STAGING_FOLDER
from laststep_sidecar.storage.backends import parallel
from laststep_sidecar.storage.backends.memory_tier import MemoryTier
from laststep_sidecar.storage.backends.volume import Volume
from laststep_sidecar.storage.repository import Repository
from laststep_store.schema.records import in_object_storage


def open_repository(
    path: str, staging: str = STAGING_FOLDER, memory: str = POD_FOLDER
) -> Repository:
    """Returns the repository at a path, which is an absolute folder or a bucket's URL.

    `staging` is the staging directory, for a bucket, and `memory` is the folder of the memory tier.
    """
    if not in_object_storage(path):
        tier = MemoryTier(Path(memory), Path(path))
        return Repository(Volume(Path(path)), parallel.each, tier=tier)
    # Imported late, so that sidecars that use a volume do not load obstore.
    from laststep_sidecar.storage.backends.bucket import Bucket
    from laststep_sidecar.storage.staging import BucketStaging

    bucket = Bucket(path)
    tier = MemoryTier(Path(memory), Path(staging))
    return Repository(bucket, parallel.each, BucketStaging(bucket, Path(staging)), tier)
