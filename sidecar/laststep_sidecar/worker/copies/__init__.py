"""Keeps a pod's copies of shards: its own, which it sends to a peer, and those that it takes.

`holdings.py` is the state, and `standing.py`, `duties.py`, `placement.py` and `sources.py` decide.
`keeper.py`, `replicator.py` and `gathering.py` carry those decisions out.
"""
