"""Measures the operator's start in a full cluster: its time, its CPU time and its memory.

    python -m benchmarks.operator_start --jobs 10000 --running 1000
    python -m benchmarks.operator_start --against ../another-checkout

The API server, etcd and the operator are real. Each running job has one worker on a node of its
own, and the other jobs have finished. A node is tainted while no operator runs, and a start lasts
from the launch of the process until that notice is in the store. With `--against`, the operators of
two checkouts take turns on the same cluster. Linux only.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.scale import fleet
from benchmarks.scale.cluster import bare_cluster, cpu_seconds, for_each, until
from benchmarks.scale.table import print_table
from benchmarks.scale_fleet import NAMESPACES, TAINT, Probe, peak_mebibytes, restart
from laststep_store.schema.keys import JobKey

CHECKOUT = Path(__file__).parents[1]
FIGURES = ("from the start to a waiting notice, s", "CPU time until then, s", "peak memory, MiB")


async def fill(cluster, jobs, running):
    """Adds the jobs and their records, and returns the key of a running job."""
    keys = [JobKey(f"team-{number % NAMESPACES}", f"job-{number}") for number in range(jobs)]
    await for_each({key.namespace for key in keys}, cluster.add_namespace)
    await fleet.add_finished_jobs(cluster, keys[running:])
    cluster.install_crd()
    await for_each(keys[running:], lambda key: fleet.add_finished_records(cluster, key))
    await restart(cluster)
    await until(lambda: "acting" in cluster.operator.logs(), "the operator to act", 0.1)
    await fleet.start_jobs(cluster, keys[:running])
    return keys[0]


async def measure_start(cluster, probe, checkout):
    """Starts the operator of that checkout, and returns the `FIGURES`."""
    await asyncio.to_thread(cluster.operator.stop)
    await probe.taint(TAINT)
    path = os.pathsep.join(str(checkout / folder) for folder in ("operator", "store", "sdk"))
    began = time.monotonic()
    await asyncio.gather(restart(cluster, PYTHONPATH=path), probe.until_noticed())
    seconds, process = time.monotonic() - began, cluster.operator_process()
    figures = seconds, cpu_seconds(process), peak_mebibytes(process)
    print(checkout, *(f"{figure:9.2f}" for figure in figures), flush=True)
    await probe.taint()
    await probe.until_noticed(False)
    return figures


async def run(directory, jobs, running, starts, against):
    """Returns the rows of the table: the medians, and their ratios to the other checkout's."""
    figures = {checkout: [] for checkout in filter(None, (CHECKOUT, against))}
    async with bare_cluster(directory) as cluster, asyncio.TaskGroup() as group:
        probe = Probe(cluster, await fill(cluster, jobs, running))
        watching = group.create_task(probe.watch())
        for _ in range(starts):
            for checkout, own in figures.items():
                own.append(await measure_start(cluster, probe, checkout))
        watching.cancel()
    ours, *others = ([*map(statistics.median, zip(*own, strict=True))] for own in figures.values())
    rows = [(name, figure, None) for name, figure in zip(FIGURES, ours, strict=True)]
    for theirs in others:
        for name, new, old in zip(FIGURES, ours, theirs, strict=True):
            rows.append((f"{name}: the other checkout", old, None))
            rows.append((f"{name}: this / the other", new / old, 1.1))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--running", type=int, default=1000, help="and as many nodes")
    parser.add_argument("--starts", type=int, default=5, help="for each median")
    parser.add_argument("--against", type=Path, help="another checkout, to compare with")
    args = parser.parse_args()
    if not 1 <= args.running <= args.jobs or args.starts < 1:
        parser.error("--running must be from 1 to --jobs, and --starts at least 1")
    against = args.against and args.against.resolve()
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            asyncio.run(run(Path(directory), args.jobs, args.running, args.starts, against))
        )


if __name__ == "__main__":
    main()
