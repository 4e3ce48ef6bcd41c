"""Holds the tiers, the places that can hold a copy of a shard, behind the interface `Tier`.

`local.py` is the pod's own memory or disk, `peer.py` is another pod of the job, and `stored.py` is
the volume or the bucket. The coordinator knows only which pods report a copy and what the storage
holds, so a new tier changes no code that commits or recovers.
"""
