"""Makes shards of the files in a folder, as a sidecar does of what its ranks have written."""

import zlib

from laststep_common.protocol.messages import File, Save, SaveResult
from laststep_sidecar.storage.shards import Shard, ShardKey

NAME = "step-000000001-00000000-0000-5000-8000-000000000000"
KEY = ShardKey(NAME, 0, 0)


def described(name, data):
    return File(name, len(data), f"crc32:{zlib.crc32(data):08x}")


def draft_of(declared=(), origin=""):
    result = SaveResult(Save(0, 1, "manual"), files=tuple(declared))
    return Shard(
        key=KEY, world_size=1, token="token", attempt=1, origin=origin, writer="pod", result=result
    )


def never():
    return False
