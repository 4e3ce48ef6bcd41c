"""Compares a text with another rank's, through the process group's store and with no collective."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from datetime import timedelta

from torch import distributed

_TIMEOUT = timedelta(seconds=60)
_exchanges = itertools.count()


def differs_from_next(text: str, ranks: Sequence[int]) -> bool:
    """Returns whether the next rank in the ring `ranks` passes another `text`.

    All of `ranks` must call this. A rank that does not answer in time, such as a rank of an older
    release, counts as having the same text.
    """
    store, rank = distributed.distributed_c10d._get_default_store(), distributed.get_rank()
    prefix = f"laststep/peers/{next(_exchanges)}"
    store.set(f"{prefix}/{rank}", text)
    key = f"{prefix}/{ranks[(ranks.index(rank) + 1) % len(ranks)]}"
    try:
        store.wait([key], _TIMEOUT)
        return bool(store.get(key).decode() != text)
    except RuntimeError:
        return False
