"""Keeps the store open to each namespace's sidecars, and the bundled etcd in working order."""

import asyncio
import base64
import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn

from laststep_operator.api.template import STORE_SECRET
from laststep_operator.controller.store.record_caches import RecordCaches
from laststep_operator.kube.client import Api, ApiError, core_path
from laststep_store.kv.etcd.auth import Tenants
from laststep_store.kv.etcd.gateway import Gateway
from laststep_store.kv.etcd.quota import reclaim_space
from laststep_store.kv.interface import StoreUnavailable

log = logging.getLogger(__name__)

_CHECK_SECONDS = 5.0


class StoreAccess:
    def __init__(
        self, api: Api, gateway: Gateway, record_caches: RecordCaches, manages_store: bool
    ) -> None:
        self._api = api
        self._gateway = gateway
        self._record_caches = record_caches
        self._manages_store = manages_store
        self._tenants = Tenants(gateway)
        # Each holds the epoch of the store for which the work was done.
        self._secured = 0
        self._admitted: dict[str, int] = {}
        self._expelled: dict[str, int] = {}
        self._published: set[str] = set()
        self._securing = asyncio.Lock()
        self._admitting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def prepare(self, namespace: str) -> None:
        """Before pods are created. With the store out, their user follows when it is back."""
        await self._publish(namespace)
        if self._record_caches.connected:
            await self._admit(namespace)

    async def expel(self, namespace: str) -> None:
        """Takes the store away from the sidecars of a namespace that has been stopped."""
        async with self._admitting[namespace]:
            epoch = self._record_caches.epoch
            if self._expelled.get(namespace) != epoch:
                self._admitted.pop(namespace, None)
                await self._tenants.remove(namespace)
                self._expelled[namespace] = epoch

    async def readmit(self, namespace: str) -> None:
        """Lets a stopped namespace's sidecars log in again, and then its jobs be planned."""
        async with self._admitting[namespace]:
            self._expelled.pop(namespace, None)
            await self._tenants.ensure(namespace)
            self._record_caches.resume(namespace)

    async def run(self, namespaces: Callable[[], set[str]]) -> NoReturn:
        while True:
            epoch = self._record_caches.epoch
            if self._record_caches.connected:
                try:
                    await self._tend(namespaces())
                except StoreUnavailable as error:
                    log.warning("cannot tend the store: %s", error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._record_caches.reconnected(epoch)

    async def _tend(self, namespaces: set[str]) -> None:
        await self._secure()
        if self._manages_store and await reclaim_space(self._gateway):
            log.warning("the store was full, and has been compacted")
        for namespace in namespaces:
            await self._admit(namespace)
        for namespace in namespaces - self._published:
            # A refusal reaches the job's status when it needs a pod.
            with contextlib.suppress(ApiError):
                await self._publish(namespace)

    async def _secure(self) -> None:
        async with self._securing:
            epoch = self._record_caches.epoch
            if self._manages_store and self._secured != epoch:
                await self._tenants.enable_auth()
                self._secured = epoch

    async def _admit(self, namespace: str) -> None:
        await self._secure()
        async with self._admitting[namespace]:
            epoch = self._record_caches.epoch
            if (
                self._admitted.get(namespace) != epoch
                and namespace not in self._record_caches.stopped
            ):
                await self._tenants.ensure(namespace)
                self._admitted[namespace] = epoch

    async def _publish(self, namespace: str) -> None:
        environ = self._tenants.connection(namespace).to_environ()
        secret = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {
                "name": STORE_SECRET,
                "labels": {"app.kubernetes.io/managed-by": "laststep"},
            },
            "data": {
                name: base64.b64encode(text.encode()).decode() for name, text in environ.items()
            },
        }
        await self._api.request(
            "PATCH",
            f"{core_path(namespace, 'secrets')}/{STORE_SECRET}",
            secret,
            params={"fieldManager": "laststep", "force": "true"},
            content_type="application/apply-patch+yaml",
        )
        self._published.add(namespace)
