"""Collects the nodes that a job's plan needs, and asks the API server what the cache lacks."""

import asyncio
import contextlib
from collections.abc import Iterable, Sequence
from datetime import datetime

from laststep_operator.controller.cache.informer_cache import InformerCache
from laststep_operator.kube.client import Api, ApiError, leases_path
from laststep_operator.plan.objects import Node, Pod

_LOOKUP_SECONDS = 2.0


def nodes_for(
    informer_cache: InformerCache, pods: Sequence[Pod], gone: set[str]
) -> dict[str, Node]:
    """Returns, by name, the nodes of these pods and every node that has a notice.

    A node that the cache lacks may just be new, so it counts as a healthy node unless it is in
    `gone`.
    """
    nodes = dict(informer_cache.noticed_nodes)
    for name in {pod.node for pod in pods if pod.node}:
        if node := informer_cache.nodes.get(("", name)):
            nodes[name] = node
        elif name not in gone:
            nodes[name] = Node(name)
    return nodes


def unknown_nodes(informer_cache: InformerCache, pods: Sequence[Pod]) -> set[str]:
    """Returns the names of the pods' nodes that the informer cache does not hold."""
    return {pod.node for pod in pods if pod.node and not informer_cache.nodes.entry(("", pod.node))}


async def confirm_gone(api: Api, informer_cache: InformerCache, names: Iterable[str]) -> set[str]:
    """Returns which of these nodes the API server says are deleted, and caches those it has."""
    gone = set()

    async def look_up(name: str) -> None:
        with contextlib.suppress(ApiError):
            if body := await api.find(f"/api/v1/nodes/{name}", _LOOKUP_SECONDS):
                informer_cache.nodes.put(body)
            else:
                gone.add(name)

    await asyncio.gather(*map(look_up, names))
    return gone


async def fetch_heartbeats(api: Api, names: Iterable[str]) -> dict[str, float]:
    """Returns when each node's kubelet last renewed its Lease, where that can be read."""
    heartbeats = {}

    async def look_up(name: str) -> None:
        with contextlib.suppress(ApiError):
            lease = await api.find(f"{leases_path('kube-node-lease')}/{name}", _LOOKUP_SECONDS)
            if renewed := (lease or {}).get("spec", {}).get("renewTime"):
                heartbeats[name] = datetime.fromisoformat(renewed).timestamp()

    await asyncio.gather(*map(look_up, names))
    return heartbeats
