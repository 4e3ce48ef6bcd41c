"""Frees space in etcd.

Only `delete_all_but` is safe on an etcd that other applications use too. Compacting, defragmenting
and revoking leases affect all of its users.
"""

import asyncio
import bisect
from collections.abc import Collection, Iterable

from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.etcd.errors import Reason
from laststep_store.kv.etcd.gateway import (
    Gateway,
    MemberFailed,
    Message,
    Refused,
    encode,
    prefix_end,
)
from laststep_store.schema import keys

_SLOW_SECONDS = 120.0
_REVOCATIONS_AT_ONCE = 64


async def current_revision(gateway: Gateway) -> int:
    """Returns etcd's current revision."""
    reply = await gateway.call("kv/range", {"key": encode(keys.ROOT), "count_only": True})
    return int(reply.body["header"]["revision"])


async def compact(gateway: Gateway, revision: int) -> None:
    """Drops etcd's history before this revision, so that new writes can reuse the space."""
    await _call_slowly(
        gateway, "kv/compaction", {"revision": str(revision), "physical": True}, Reason.COMPACTED
    )


async def reclaim_space(gateway: Gateway) -> bool:
    """Compacts and defragments etcd if it has run out of space. Returns whether it had.

    It also clears the NOSPACE alarm, without which etcd would go on refusing writes.
    """
    reply = await gateway.call("maintenance/alarm", {"action": "GET"})
    alarms = [alarm for alarm in reply.body.get("alarms", []) if alarm.get("alarm") == "NOSPACE"]
    if not alarms:
        return False
    await compact(gateway, await current_revision(gateway))
    # One at a time: a member serves nothing while it rewrites its file.
    for endpoint in gateway.connection.endpoints:
        try:
            await gateway.call_member(endpoint, "maintenance/defragment", {}, _SLOW_SECONDS)
        except MemberFailed:
            continue  # If it returns still full, it raises the alarm again.
    for alarm in alarms:
        await gateway.call("maintenance/alarm", alarm | {"action": "DEACTIVATE"})
    return True


async def delete_all_but(
    gateway: Gateway, prefix: str, kept_prefixes: Iterable[str], known_keys: Iterable[str]
) -> None:
    """Deletes the keys under `prefix`, except those under one of `kept_prefixes`.

    The kept prefixes split the keys into ranges. To save requests, a range is deleted only if it
    holds one of `known_keys`, which are the keys that the caller has seen in etcd.
    """
    bounds = [prefix.encode()]
    for kept in sorted(kept_prefixes):
        bounds += [kept.encode(), prefix_end(kept)]
    bounds.append(prefix_end(prefix))
    raw_keys = (key.encode(errors="surrogateescape") for key in known_keys)
    ends = {bisect.bisect_right(bounds, key) for key in raw_keys}
    # The bounds open and close gaps in turn, so an odd index is the end of a gap.
    for end in (end for end in ends if end % 2):
        gap = {"key": encode(bounds[end - 1]), "range_end": encode(bounds[end])}
        await _call_slowly(gateway, "kv/deleterange", gap)


async def unused_leases(store: EtcdStore, tolerated: int) -> set[str]:
    """Returns the IDs of the etcd leases to which none of laststep's keys is attached.

    If etcd has at most `tolerated` leases in all, it skips the search and returns none.
    """
    reply = await store.gateway.call("lease/leases", {})
    leases = {lease["ID"] for lease in reply.body.get("leases", [])}
    if len(leases) <= tolerated:
        return set()
    async for page in store.pages(keys.ROOT, keys_only=True):
        leases.difference_update(entry.get("lease") for entry in page.body.get("kvs", []))
    return leases


async def revoke_leases(gateway: Gateway, leases: Collection[str]) -> None:
    """Revokes the leases with these IDs, ignoring any that has lapsed already."""

    async def revoke(lease: str) -> None:
        try:
            await gateway.call("lease/revoke", {"ID": lease})
        except Refused as error:
            if error.reason is not Reason.LEASE_NOT_FOUND:
                raise

    listed = list(leases)
    for start in range(0, len(listed), _REVOCATIONS_AT_ONCE):
        await asyncio.gather(*map(revoke, listed[start : start + _REVOCATIONS_AT_ONCE]))


async def _call_slowly(
    gateway: Gateway, path: str, request: Message, unless: Reason | None = None
) -> None:
    """Makes a call that may take long, and ignores a refusal for the reason `unless`."""
    # A quick call first finds a member that answers.
    reply = await gateway.call("kv/range", {"key": encode(keys.ROOT), "count_only": True})
    try:
        await gateway.call_member(reply.endpoint, path, request, _SLOW_SECONDS)
    except Refused as error:
        if unless is None or error.reason is not unless:
            raise
