"""Measures checkpoints that go to the memory of peers first, as ratios within one run.

    python -m benchmarks.peers [ROW ...] [--link 10]

Sidecars, launchers and ranks are real processes, with a real etcd, and a MinIO that is throttled to
20 MiB/s unless a row says otherwise. All share this machine's cores, and none has a memory limit.
Loopback is bound by those cores, unlike a network, so `--link` repeats the rows that send shards
with a limit on each pod's rate. That needs root, `ip` and `tc`. The defaults need 12 GiB of memory.
"""

import argparse
import multiprocessing
from pathlib import Path

from benchmarks.peers import floors
from benchmarks.peers.rows import ON_LINK, ROWS, measure


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of: {', '.join(ROWS)}")
    parser.add_argument("--dir", type=Path, help="for MinIO; a temporary folder by default")
    parser.add_argument("--mib", type=int, default=1024, help="the state that one worker holds")
    parser.add_argument("--workers", type=int, default=2, choices=range(2, 5))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--link", type=float, metavar="GBIT", help="a pod's rate, in Gbit/s")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; there are {', '.join(ROWS)}")
    if min(args.mib, args.rounds) < 1 or (args.link is not None and args.link <= 0):
        parser.error("--mib, --rounds and --link must be positive")
    names = [name for name in ROWS if name in args.rows or not args.rows]
    print(f"TCP copy: {floors.TCP_COPY}.\nmemcpy: {floors.MEMCPY}.")
    measure(args, names)
    if args.link and (names := [name for name in names if name in ON_LINK]):
        spawn = multiprocessing.get_context("spawn")
        process = spawn.Process(target=measure, args=(args, names, args.link))
        process.start()
        process.join()
        raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
