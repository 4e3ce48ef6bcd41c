"""Detects that Kubernetes' own etcd was restored from a backup without a bump of its revision.

Resource versions are then handed out a second time. Watches wait for versions that are yet to come,
and the caches take every object for older than their own copy. Restarting the process cures both.
"""

import asyncio
import contextlib
from typing import NoReturn

from laststep_operator.controller.cache.object_cache import version_of
from laststep_operator.kube.client import NO_OBJECTS, Api, ApiError

CHECK_SECONDS = 10.0
_EMPTY_LIST = {"fieldSelector": NO_OBJECTS}


class ApiServerRestored(Exception):
    """The resource version of the API server has decreased, so the process must restart."""


async def watch(api: Api) -> NoReturn:
    """Polls the current resource version, and raises `ApiServerRestored` if it decreases."""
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
