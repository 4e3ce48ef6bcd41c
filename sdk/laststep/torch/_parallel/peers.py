"""Lets ranks check that they hold the same string, through torch.distributed's key-value store.

No collective is used, so a rank that does not take part cannot hang the others.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from datetime import timedelta

from torch import distributed

_TIMEOUT = timedelta(seconds=60)
_exchanges = itertools.count()


def differs_from_next(text: str, ranks: Sequence[int]) -> bool:
    """Returns whether this rank's `text` differs from that of the next rank in `ranks`.

    The last rank compares with the first, and all of `ranks` must call this. A rank that does not
    answer in time, as one of an older release would not, counts as having the same text.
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
