"""torchrun, where the second worker's agent is slow to see that the exit barrier is open."""

import os
import sys
from pathlib import Path

from torch.distributed import run
from torch.distributed.elastic.utils import store

from tests.support.wait import until

folder, is_host = Path(sys.argv[1]), os.environ["RANK"] == "0"
check_in, barrier = store._barrier_nonblocking, store.barrier


def check_in_and_lag(store, world_size, key_prefix):
    key = check_in(store, world_size, key_prefix)
    if "terminal_state" in key_prefix and not is_host:
        until((folder / "host-passed").exists)
    return key


def pass_barrier(*arguments, **options):
    barrier(*arguments, **options)
    (folder / ("host-passed" if is_host else "other-passed")).touch()


store._barrier_nonblocking, store.barrier = check_in_and_lag, pass_barrier
run.main(["--nproc-per-node=2", "--no-python", "true"])
print("left after the other:", (folder / "other-passed").exists())
