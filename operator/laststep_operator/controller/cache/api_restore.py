"""Notices that Kubernetes' own etcd has been restored without a bump of its revision.

Resource versions are then handed out again. Watches wait for versions that are yet to come, and the
caches take every object for older than their own. A process that starts afresh has neither trouble.
"""

import asyncio
import contextlib
from typing import NoReturn

from laststep_operator.controller.cache.object_cache import version_of
from laststep_operator.kube.client import NO_OBJECTS, Api, ApiError

CHECK_SECONDS = 10.0
_EMPTY_LIST = {"fieldSelector": NO_OBJECTS}


class ApiServerRestored(Exception):
    pass


async def watch(api: Api) -> NoReturn:
    """Raises `ApiServerRestored`."""
    before = 0
    while True:
        with contextlib.suppress(ApiError):
            version = version_of(await api.request("GET", "/api/v1/nodes", params=_EMPTY_LIST))
            if version < before:
                raise ApiServerRestored(
                    f"Kubernetes has gone back from resource version {before} to {version}, "
                    f"as when its etcd is restored: exiting, to start afresh"
                )
            before = version
        await asyncio.sleep(CHECK_SECONDS)
