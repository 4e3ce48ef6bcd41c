"""Finds this process's rank and the number of ranks in the job."""

from __future__ import annotations

import os

from torch import distributed


def rank_and_world_size() -> tuple[int, int]:
    """Returns the rank and the world size, from the process group or else from the environment."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
