"""Chooses the pods that are to hold a copy of a worker's shards. It does no I/O."""

import collections
from collections.abc import Container

from laststep_store.schema.records import Peer, Peers

MAX_CANDIDATES = 3


def candidates(peers: Peers, uid: str, members: Container[str]) -> list[Peer]:
    """Returns the pods to which the pod `uid` offers a shard, in the order in which it tries them.

    None of them is on the pod's own node, or has a notice. A pod that is leaving prefers its
    replacement, which needs the shard anyway. Otherwise members in another zone come first, in an
    order that gives each member one other's shards if the zones are of similar size.
    """
    if (own := peers.by_uid.get(uid)) is None:
        return []
    ring = sorted(
        (peer for peer in peers.pods if peer.uid in members or peer is own),
        key=lambda peer: (peer.zone, peer.node, peer.worker, peer.uid),
    )
    has_zones = len({peer.zone for peer in ring}) > 1
    domains = collections.Counter(peer.zone if has_zones else peer.node for peer in ring)
    start = (ring.index(own) + max(domains.values())) % len(ring)
    ordered = sorted(ring[start:] + ring[:start], key=lambda peer: peer.zone == own.zone)
    if own.leaving:
        others = [peer for peer in peers.pods if peer.uid not in members]
        replacements = [peer for peer in others if peer.worker == own.worker]
        ordered = [*replacements, *ordered, *(p for p in others if p.worker != own.worker)]
    return [peer for peer in ordered if not peer.leaving and peer.node != own.node][:MAX_CANDIDATES]


def has_candidate(peers: Peers, uid: str) -> bool:
    """Returns whether another node than that of the pod `uid` has a pod without a notice."""
    own = peers.by_uid.get(uid)
    return own is not None and any(not p.leaving and p.node != own.node for p in peers.pods)
