"""Gives each namespace's sidecars access to the store, and maintains the bundled etcd."""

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
    """Manages each namespace's etcd user, and the Secret that holds that user's credentials.

    The work is repeated after each reconnection, because the store may have been wiped.
    """

    def __init__(
        self, api: Api, gateway: Gateway, record_caches: RecordCaches, manages_store: bool
    ) -> None:
        self._api = api
        self._gateway = gateway
        self._record_caches = record_caches
        self._manages_store = manages_store
        self._tenants = Tenants(gateway)
        # Each of these holds the `RecordCaches.epoch` in which that work was last done.
        self._auth_epoch = 0
        self._granted: dict[str, int] = {}
        self._revoked: dict[str, int] = {}
        self._published: set[str] = set()
        self._auth_lock = asyncio.Lock()
        self._user_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def prepare(self, namespace: str) -> None:
        """Writes a namespace's Secret and creates its etcd user, before pods are created there.

        If the store is unreachable, `run` creates the user later.
        """
        await self._publish_secret(namespace)
        if self._record_caches.connected:
            await self._grant(namespace)

    async def revoke(self, namespace: str) -> None:
        """Removes the etcd user of a namespace that has exceeded its share of the store."""
        async with self._user_locks[namespace]:
            epoch = self._record_caches.epoch
            if self._revoked.get(namespace) != epoch:
                self._granted.pop(namespace, None)
                await self._tenants.remove(namespace)
                self._revoked[namespace] = epoch

    async def restore(self, namespace: str) -> None:
        """Restores the etcd user that a namespace lost for exceeding its share of the store."""
        async with self._user_locks[namespace]:
            self._revoked.pop(namespace, None)
            await self._tenants.ensure(namespace)
            self._record_caches.resume(namespace)

    async def run(self, namespaces: Callable[[], set[str]]) -> NoReturn:
        """Keeps an etcd user and a Secret in place for each of `namespaces`, until it is cancelled.

        For the bundled etcd, it also keeps authentication on and frees space when the store is
        full.
        """
        while True:
            epoch = self._record_caches.epoch
            if self._record_caches.connected:
                try:
                    await self._maintain(namespaces())
                except StoreUnavailable as error:
                    log.warning("cannot maintain the store's users and space: %s", error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._record_caches.reconnected(epoch)

    async def _maintain(self, namespaces: set[str]) -> None:
        await self._enable_auth()
        if self._manages_store and await reclaim_space(self._gateway):
            log.warning("the store was full, and has been compacted")
        for namespace in namespaces:
            await self._grant(namespace)
        for namespace in namespaces - self._published:
            # A refusal reaches the job's status when it needs a pod.
            with contextlib.suppress(ApiError):
                await self._publish_secret(namespace)

    async def _enable_auth(self) -> None:
        async with self._auth_lock:
            epoch = self._record_caches.epoch
            if self._manages_store and self._auth_epoch != epoch:
                await self._tenants.enable_auth()
                self._auth_epoch = epoch

    async def _grant(self, namespace: str) -> None:
        """Makes sure that a namespace has its etcd user, unless it is locked out for overuse.

        The user is written once after each connection to the store, which may have been wiped.
        """
        await self._enable_auth()
        async with self._user_locks[namespace]:
            epoch = self._record_caches.epoch
            if (
                self._granted.get(namespace) != epoch
                and namespace not in self._record_caches.stopped
            ):
                await self._tenants.ensure(namespace)
                self._granted[namespace] = epoch

    async def _publish_secret(self, namespace: str) -> None:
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
