"""Defines the format of checkpoints, the places that hold them, and the operations on them.

`repository.py` has the operations on the checkpoints in the storage, `tiers/` moves shards between
the places that can hold a copy, and `backends/` has the file operations under both.
"""
