"""Enforces etcd's size limits in every store, so that code tested in memory also works on etcd."""

from collections.abc import Sequence

from laststep_store.kv.interface import MAX_OPERATIONS, MAX_VALUE_BYTES, Guards, Put, Write

# etcd takes requests of 1.5 MiB; the rest is left for keys and framing.
MAX_TRANSACTION_BYTES = 1400 << 10


def check_transaction(guards: Guards, writes: Sequence[Write]) -> None:
    """Raises `ValueError` for a transaction that is too large."""
    if (count := max(len(guards), len(writes))) > MAX_OPERATIONS:
        raise ValueError(f"{count} operations in a transaction; the limit is {MAX_OPERATIONS}")
    total = sum(len(value or b"") for value in guards.values())
    for write in writes:
        if isinstance(write, Put):
            size = len(write.value)
            if size > MAX_VALUE_BYTES:
                raise ValueError(f"{write.key} is {size} bytes; the limit is {MAX_VALUE_BYTES}")
            total += size
    if total > MAX_TRANSACTION_BYTES:
        raise ValueError(f"a transaction of {total} bytes; the limit is {MAX_TRANSACTION_BYTES}")
