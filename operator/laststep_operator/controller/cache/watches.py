"""Puts kopf's watch events into the informer cache, and fills their gaps with LIST requests.

kopf reports neither when a list is complete, nor which objects vanished while it was not watching,
nor whether a watch is alive. So one list for each kind of object fills the cache at the start, and
is repeated to find missed deletions. And the API server is asked to end every watch after
`WATCH_SECONDS`, because a watch that ends in that way has delivered all its events.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import aiohttp

from laststep_operator.api.names import GROUP, JOB_LABEL, PLURAL, VERSION
from laststep_operator.controller.cache.informer_cache import InformerCache
from laststep_operator.controller.cache.object_cache import ObjectCache, name_of, version_of
from laststep_operator.kube.client import Api, ApiError

log = logging.getLogger(__name__)

WATCH_SECONDS = 5
"""How long each watch request lasts."""
SILENCE_SECONDS = 12
"""How long a watch may show no sign of life before frequent LIST requests take its place."""
STALE_SECONDS = 60
"""How long a watch may show no sign of life before /healthz fails."""
RESYNC_SECONDS = 900
"""The time between two LIST requests for a kind of object while its watch works."""
_LIST_RETRY_SECONDS = 2


@dataclass
class _Watch:
    """The state of the watch of one kind of object, in one namespace or in all of them."""

    api_root: str
    plural: str
    cache: ObjectCache[Any]
    namespace: str = ""
    selector: str = ""
    alive_at: float = field(default_factory=time.monotonic)
    """When the watch last delivered an event or ended on time."""
    list_due: asyncio.Event = field(default_factory=asyncio.Event)
    """Is set when a LIST is needed, as after a restart of the watch, which can miss deletions."""
    synced: asyncio.Event = field(default_factory=asyncio.Event)
    """Is set once the cache holds every object that existed when the operator started."""

    @property
    def path(self) -> str:
        """Returns the URL path at which the objects are listed and watched."""
        scope = f"/namespaces/{self.namespace}" if self.namespace else ""
        return f"{self.api_root}{scope}/{self.plural}"

    @property
    def silent_seconds(self) -> float:
        """Returns for how long the watch has shown no sign of life."""
        return time.monotonic() - self.alive_at

    def mark_alive(self) -> None:
        """Records that the watch has just shown a sign of life."""
        self.alive_at = time.monotonic()


class Watches:
    """Keeps the informer cache's jobs, pods and nodes complete and current."""

    def __init__(self, informer_cache: InformerCache, namespaces: Collection[str] = ()) -> None:
        """Tracks jobs and pods in `namespaces`, or in the whole cluster if none are given."""
        watches = [_Watch("/api/v1", "nodes", informer_cache.nodes)]
        for namespace in sorted(namespaces) or [""]:
            watches += [
                _Watch(f"/apis/{GROUP}/{VERSION}", PLURAL, informer_cache.jobs, namespace),
                _Watch("/api/v1", "pods", informer_cache.pods, namespace, JOB_LABEL),
            ]
        self._watches = {(watch.plural, watch.namespace): watch for watch in watches}

    def on_event(self, plural: str, body: Mapping[str, Any], deleted: bool) -> None:
        """Updates the cache with an object from one of kopf's lists or watches."""
        watch = self._watches.get((plural, "")) or self._watches[plural, name_of(body)[0]]
        watch.mark_alive()
        if deleted:
            watch.cache.deleted(body)
        else:
            watch.cache.put(body)

    def on_response(self, response: aiohttp.ClientResponse) -> str | None:
        """Inspects the API server's response to one of kopf's requests, to follow kopf's watches.

        A watch response that runs to its end shows that the watch is alive. A list response shows
        that kopf is starting the watch anew, so a LIST of our own is scheduled, and the resource's
        plural name, such as `pods`, is returned. Otherwise the result is `None`.
        """
        for watch in self._watches.values():
            if response.ok and response.url.path.endswith(watch.path):
                if "watch" in response.url.query:
                    response.content.on_eof(watch.mark_alive)
                elif "continue" not in response.url.query:
                    watch.list_due.set()
                    return watch.plural
        return None

    def stale(self) -> list[str]:
        """Returns the resources whose watch has shown no sign of life for `STALE_SECONDS`."""
        watches = self._watches.values()
        return sorted({watch.plural for watch in watches if watch.silent_seconds > STALE_SECONDS})

    async def wait_for_cache_sync(self) -> None:
        """Waits until the cache holds every object that existed when the operator started."""
        for watch in self._watches.values():
            await watch.synced.wait()

    async def run(self, api: Api) -> None:
        """Lists each kind of object whenever that is due, until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for watch in self._watches.values():
                tasks.create_task(_resync_forever(api, watch))


async def _resync_forever(api: Api, watch: _Watch) -> NoReturn:
    """Lists one kind of object again and again, to correct what its watch has missed.

    It lists after each of kopf's own lists, every `RESYNC_SECONDS`, and more often while the watch
    is silent. Our list begins after kopf's, so any later deletion comes through kopf's watch.
    """
    listed_at = time.monotonic()
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await watch.list_due.wait()
        age = time.monotonic() - listed_at
        interval = WATCH_SECONDS if watch.silent_seconds > SILENCE_SECONDS else RESYNC_SECONDS
        if not watch.list_due.is_set() and age <= interval:
            continue
        watch.list_due.clear()
        try:
            await _list(api, watch)
        except ApiError as error:
            log.warning("cannot list %s: %s", watch.plural, error)
            await asyncio.sleep(_LIST_RETRY_SECONDS)
            watch.list_due.set()
        else:
            listed_at = time.monotonic()
            watch.synced.set()


async def _list(api: Api, watch: _Watch) -> None:
    """Puts every object into the cache, and removes from it the objects that no longer exist."""
    names = set()
    async for page in api.pages(watch.path, {"labelSelector": watch.selector}):
        for body in page["items"]:
            names.add(name_of(body))
            watch.cache.put(body)
            await asyncio.sleep(0)
    watch.cache.listed(names, version_of(page), watch.namespace)
