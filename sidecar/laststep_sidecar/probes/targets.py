"""Chooses which of a job's pods each sidecar probes. It does no I/O."""

import collections
import hashlib

from laststep_store.schema.records import Peer, Peers

WITNESSES = 3
"""From how many other nodes each pod is probed."""


def probed_by(peers: Peers, uid: str) -> list[Peer]:
    """Returns the pods that the pod `uid` probes.

    The nodes form a ring, and each pod is probed by one pod on each of the `WITNESSES` nodes before
    its own. The ring is ordered by a hash, since nodes with similar names tend to fail together.
    """
    if (own := peers.by_uid.get(uid)) is None:
        return []
    by_node = collections.defaultdict(list)
    for peer in peers.pods:
        by_node[peer.node].append(peer)
    ring = sorted(by_node, key=lambda node: hashlib.sha256(node.encode()).digest())
    start, neighbors = ring.index(own.node), by_node[own.node]
    following = (ring[start + 1 :] + ring[:start])[:WITNESSES]
    share = slice(neighbors.index(own), None, len(neighbors))
    return [peer for node in following for peer in by_node[node][share]]
