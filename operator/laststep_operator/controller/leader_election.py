"""Elects the one replica that reconciles, through a Kubernetes Lease.

The `kubernetes` package's election does not bound a renewal that hangs, so its leader can outlive
its Lease, and it cannot release the Lease. As in client-go, a Lease is timed on the observer's own
clock, from when the observer last saw it change.
"""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime
from typing import NoReturn

from laststep_common.log_once import LogOnce
from laststep_operator.api.names import LEASE_NAME
from laststep_operator.kube.client import Api, ApiError, Body, leases_path

log = logging.getLogger(__name__)

LEASE_SECONDS = 12
# Shorter than the Lease, so that the leader has stopped before another replica may take over.
GIVE_UP_SECONDS = 10.0
RETRY_SECONDS = 1.0
_REQUEST_SECONDS = 3.0


class LeadershipLost(Exception):
    """This replica no longer holds the Lease, so it must stop reconciling and exit."""


class LeaderElection:
    """Acquires, renews and releases the operator's Lease for one replica."""

    def __init__(self, api: Api, namespace: str, identity: str) -> None:
        self._api = api
        self._leases = leases_path(namespace)
        self._path = f"{self._leases}/{LEASE_NAME}"
        self._identity = identity
        self._seen: Body | None = None
        self._seen_at = 0.0
        self._renewed_at = 0.0

    async def win(self) -> None:
        """Waits until this replica has acquired the Lease."""
        log_once = LogOnce(log)
        while True:
            try:
                if await self._claim():
                    return
            except ApiError as error:
                if error.status != 409:
                    log_once.reset(keep=[str(error)])
                    log_once.warning(str(error), "cannot take the Lease: %s", error)
            await asyncio.sleep(RETRY_SECONDS)

    async def hold(self) -> NoReturn:
        """Keeps renewing the Lease, and raises `LeadershipLost` before the Lease expires."""
        cause = "no answer"
        while True:
            try:
                async with asyncio.timeout(self._renewed_at + GIVE_UP_SECONDS - time.monotonic()):
                    await asyncio.sleep(RETRY_SECONDS)
                    if not await self._claim():
                        raise LeadershipLost("another replica holds the Lease")
            except ApiError as error:
                cause = str(error)
            except TimeoutError:
                raise LeadershipLost(
                    f"could not renew the Lease: {cause}. Exiting, so that a standby can lead; "
                    "if this recurs, check the connection to the API server"
                ) from None

    async def release(self) -> None:
        """Gives up the Lease if this replica holds it. Call it only after reconciling stops."""
        with contextlib.suppress(ApiError):
            lease = await self._api.find(self._path, _REQUEST_SECONDS)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                del lease["spec"]["holderIdentity"]
                await self._api.request("PUT", self._path, lease, seconds=_REQUEST_SECONDS)

    async def _claim(self) -> bool:
        """Tries once to acquire or renew the Lease, and returns whether this replica holds it."""
        lease = await self._api.find(self._path, _REQUEST_SECONDS)
        now = time.monotonic()
        spec = lease["spec"] if lease else {}
        # A deleted Lease frees nothing: its holder goes on until it notices.
        if lease and spec != self._seen:
            self._seen, self._seen_at = spec, now
        seen = self._seen or {}
        if seen.get("holderIdentity") not in (None, "", self._identity) and (
            now < self._seen_at + seen.get("leaseDurationSeconds", LEASE_SECONDS)
        ):
            return False
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        claim: Body = {"leaseDurationSeconds": LEASE_SECONDS, "renewTime": stamp}
        if spec.get("holderIdentity") != self._identity:
            claim["holderIdentity"] = self._identity
            claim["acquireTime"] = stamp
            claim["leaseTransitions"] = spec.get("leaseTransitions", -1) + 1
        method, path = ("PUT", self._path) if lease else ("POST", self._leases)
        body = (lease or {"metadata": {"name": LEASE_NAME}}) | {"spec": spec | claim}
        self._seen = (await self._api.request(method, path, body, seconds=_REQUEST_SECONDS))["spec"]
        self._renewed_at = now
        return True
