"""Lists the rows, and measures a choice of them."""

import contextlib
import os
import time

from benchmarks import workers
from benchmarks.peers import link, losses, on_cluster, others, stall, transfers
from benchmarks.scale.table import print_table

ROWS = {
    "sharded": transfers.sharded,
    "replicated": transfers.replicated,
    "restore": transfers.restore,
    "reads": losses.reads,
    "stall": stall.stall,
    "growth": transfers.growth,
    "others": others.others,
    "lost": on_cluster.lost,
    "handover": on_cluster.pause,
}
ON_LINK = ("sharded", "restore")


def measure(args, names, gigabits=None):
    """Measures the named rows and prints their table, on a link of that rate if one is given."""
    if gigabits:
        link.enter(gigabits)
    workers.preload("benchmarks.peers.job", "torch._dynamo")
    rows = []
    with contextlib.ExitStack() as args.stack:
        for name in names:
            start = time.monotonic()
            rows += ROWS[name](args)
            print(f"Measured {name} in {time.monotonic() - start:.0f} s", flush=True)
    del args.stack
    network = f"{gigabits:g} Gbit/s a pod" if gigabits else "loopback"
    print(f"\n{args.workers} workers of {args.mib} MiB, {os.cpu_count()} cores, {network}", end="")
    print_table(rows)
