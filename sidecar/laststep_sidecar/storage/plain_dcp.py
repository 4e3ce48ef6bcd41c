"""Lets a run start from a folder of PyTorch Distributed Checkpoint (DCP) that no job committed.

The folder's `.metadata` is a pickle, so it is never parsed here. Only the ranks load it.
"""

import re
import uuid

from laststep_common.formats.dcp_files import CONTENTS, PLAIN_METADATA
from laststep_common.protocol.messages import Committed, File
from laststep_sidecar.storage.repository import Repository, Unusable

_STEP = re.compile(r"(?:(?:.*[-_])?(?:step|iter|checkpoint)[-_]?)?(\d{1,15})")


async def is_folder(repository: Repository) -> bool:
    """Returns whether the repository's own path is a complete DCP folder."""
    for name in (PLAIN_METADATA, CONTENTS):
        if await repository.files.read(name) is not None:
            return True
    return False


def split(location: str) -> tuple[str, str]:
    """Splits a folder's path or URL into that of its parent and its own name."""
    parent, _, name = location.rstrip("/").rpartition("/")
    if parent.endswith(":/"):
        raise Unusable("a DCP checkpoint must be in a folder of its bucket")
    return parent or "/", name


def describe(location: str, world_size: int, weights_only: bool) -> Committed:
    """Returns what the ranks need to load the folder at `location`.

    Raises `Unusable` if the run is to go on from the folder's step, and its name gives none.
    """
    found = _STEP.fullmatch(split(location)[1])
    if not (found or weights_only):
        raise Unusable(
            "a DCP folder's step is taken from its name, as in step-1000: rename it, or set "
            "checkpoint.initWeightsOnly to start at step 0"
        )
    step = int(found[1]) if found else 0
    identity = str(uuid.uuid5(uuid.NAMESPACE_URL, location))
    # Under a checkpoint's name, a pod's download is deleted as that of any other source is.
    name = f"step-{step:09d}-{identity}"
    return Committed(identity, name, step, "manual", world_size, root=location, is_plain=True)


async def files_in(parent: Repository, name: str) -> list[File]:
    """Returns the files of the folder `name`, which have no checksums."""
    return [File(file, size) for file, size in (await parent.contents(name)).items()]
