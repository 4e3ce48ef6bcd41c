"""Defines the format of checkpoints in the storage, and the operations on them.

`repository.py` has the operations, and `backends/` says how to add another kind of storage.
"""
