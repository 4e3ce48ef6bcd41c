"""Keeps the inventory current, through kopf's watches and our own lists.

kopf tells neither when a list is complete, nor what vanished between two lists, nor whether a
watch is alive. So each watch is asked to end after a few seconds, and its requests are observed:
one that ends on time has delivered everything, and one that does not is cut and resumed. kopf's own
lists are emptied, since it would only spend a task on each object that ours bring anyway.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import kopf
from kubernetes.aio.client.configuration import Configuration

from laststep_operator.api.names import GROUP, JOB_LABEL, PLURAL, VERSION
from laststep_operator.controller.cache.informer_cache import InformerCache
from laststep_operator.controller.cache.object_cache import ObjectCache, name_of, version_of
from laststep_operator.kube.client import Api, ApiError, open_session

log = logging.getLogger(__name__)

WATCH_SECONDS = 5
CUT_SECONDS = 7
# With no watch getting through at all, lists stand in.
POLL_SECONDS = 12
RESYNC_SECONDS = 900
STALE_SECONDS = 60


@dataclass
class _Kind:
    group: str
    version: str
    plural: str
    cache: ObjectCache[Any]
    selector: str = ""
    namespace: str = ""
    heard_at: float = field(default_factory=time.monotonic)
    relisted: asyncio.Event = field(default_factory=asyncio.Event)
    filled: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def path(self) -> str:
        root = f"/apis/{self.group}" if self.group else "/api"
        scope = f"/namespaces/{self.namespace}" if self.namespace else ""
        return f"{root}/{self.version}{scope}/{self.plural}"

    def apply_orders(self) -> None:
        self.heard_at = time.monotonic()


class _NoDiffs(kopf.DiffBaseStorage):
    """Spares kopf its copies of each event's object, which only handlers of changes need."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        pass


class Watches:
    def __init__(
        self,
        configuration: Configuration,
        api: Api,
        informer_cache: InformerCache,
        namespaces: Collection[str] = (),
    ) -> None:
        self._configuration = configuration
        self._api = api
        self._namespaces = sorted(namespaces)
        self._kinds = [_Kind("", "v1", "nodes", informer_cache.nodes)]
        for namespace in self._namespaces or [""]:
            self._kinds += [
                _Kind(GROUP, VERSION, PLURAL, informer_cache.jobs, "", namespace),
                _Kind("", "v1", "pods", informer_cache.pods, JOB_LABEL, namespace),
            ]
        self.started = asyncio.Event()
        """kopf has installed its signal handlers, which may now be replaced."""

    def stale(self) -> list[str]:
        now = time.monotonic()
        return sorted({kind.plural for kind in self._kinds if now - kind.heard_at > STALE_SECONDS})

    async def filled(self) -> None:
        for kind in self._kinds:
            await kind.filled.wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for kind in self._kinds:
                tasks.create_task(self._keep_listed(kind))
            await self._run_kopf()
            raise RuntimeError("the watches have stopped")

    async def _run_kopf(self) -> None:
        registry = kopf.OperatorRegistry()
        settings = kopf.OperatorSettings()
        settings.scanning.disabled = True
        settings.posting.enabled = False
        settings.process.ultimate_exiting_timeout = None
        settings.queueing.idle_timeout = 0.5
        settings.networking.connect_timeout = CUT_SECONDS
        settings.networking.error_backoffs = itertools.repeat(2.0)
        settings.watching.server_timeout = WATCH_SECONDS
        settings.watching.client_timeout = CUT_SECONDS
        settings.persistence.diffbase_storage = _NoDiffs()
        for kind in {kind.plural: kind for kind in self._kinds}.values():
            scopes = {each.namespace: each for each in self._kinds if each.plural == kind.plural}
            if kind.selector:
                settings.watching.label_selectors[kind.group, kind.version, kind.plural] = (
                    kind.selector
                )
            kopf.on.event(kind.group, kind.version, kind.plural, param=scopes, registry=registry)(
                _on_event
            )

        @kopf.on.login(registry=registry)
        async def log_in(**_: Any) -> kopf.AiohttpSession:
            # A new connection each time: whatever silenced one may have silenced the idle ones.
            session = open_session(self._configuration, self._observe, force_close=True)
            server = str(self._configuration.host)
            return kopf.AiohttpSession(server=server, aiohttp_session=session)

        await kopf.operator(
            registry=registry,
            settings=settings,
            identity="laststep",  # type: ignore[arg-type]
            standalone=True,
            clusterwide=not self._namespaces,
            namespaces=self._namespaces,
            ready_flag=self.started,
        )

    async def _observe(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        kind = next((kind for kind in self._kinds if request.url.path.endswith(kind.path)), None)
        watching = "watch" in request.url.query
        if kind and not watching:
            # No object has such a name. The answer still has the version to watch from.
            request.url = request.url.update_query(fieldSelector="metadata.name=-")
        response = await send(request)
        if kind and response.ok and watching:
            response.content.on_eof(kind.apply_orders)
        elif kind and response.ok:
            kind.relisted.set()
        return response

    async def _keep_listed(self, kind: _Kind) -> None:
        """Lists after kopf does, so that any later deletion comes through its watch."""
        listed_at = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await kind.relisted.wait()
            now = time.monotonic()
            silent = now - kind.heard_at > POLL_SECONDS and now - listed_at > WATCH_SECONDS
            if not (kind.relisted.is_set() or silent or now - listed_at > RESYNC_SECONDS):
                continue
            kind.relisted.clear()
            try:
                await self._list(kind)
            except ApiError as error:
                log.warning("cannot list %s: %s", kind.plural, error)
                await asyncio.sleep(2)
                kind.relisted.set()
            else:
                listed_at = time.monotonic()
                kind.filled.set()

    async def _list(self, kind: _Kind) -> None:
        names = set()
        async for page in self._api.pages(kind.path, {"labelSelector": kind.selector}):
            for body in page["items"]:
                names.add(name_of(body))
                kind.cache.put(body)
                await asyncio.sleep(0)
        kind.cache.listed(names, version_of(page), kind.namespace)


async def _on_event(*, event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
    kind = param.get("") or param[name_of(event["object"])[0]]
    kind.apply_orders()
    if event["type"] == "DELETED":
        kind.cache.deleted(event["object"])
    else:
        kind.cache.put(event["object"])
