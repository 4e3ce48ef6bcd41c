"""Measures the pause in training when a node is drained, with a handover and without one.

python -m benchmarks.handover
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.paced.journal import lost_seconds, repeated, step_seconds
from benchmarks.paced.on_laststep import OnLaststep, installed_cluster

SETTLE_STEPS = 30
TARGET = 1 / 20


class Drain(NamedTuple):
    """The seconds that one drain cost: the whole pause, the save and the load."""

    pause: float
    """The time after the drain that was not spent on steps, including both saves."""
    save: float
    load: float


def drain(job, worker):
    """Drains a worker's node, waits until the job has settled, and returns the timings."""
    cluster, journal = job.cluster, job.journal
    job.until(lambda: len(latest(journal)) >= SETTLE_STEPS)
    before, node = latest(journal), job.node(worker)
    with cluster.draining(node):
        job.until(lambda: latest(journal)[SETTLE_STEPS].attempt != before[-1].attempt)
    cluster.cordon(node, False)
    steps = journal.steps(before[-1].time, latest(journal)[SETTLE_STEPS].time)
    if repeated(steps):
        raise RuntimeError(f"{repeated(steps)} steps were lost")
    seconds = steps[-1].time - steps[0].time
    save, load = (
        max(e["seconds"] for e in journal.entries(each)[-2:]) for each in ("save", "load")
    )
    return Drain(lost_seconds(steps, seconds, step_seconds(steps)), save, load)


def latest(journal):
    """Returns the steps of the latest attempt."""
    steps = journal.steps()
    return [step for step in steps if step.attempt == steps[-1].attempt]


def measure(cluster, args, name, **spec):
    """Runs a job through several drains, and returns the median timings."""
    with OnLaststep(cluster, name, args.mib, args.replacement, **spec) as job:
        drains = [drain(job, worker=number % 2) for number in range(args.rounds)]
    print(f"{name}: pauses of {', '.join(f'{each.pause:.2f}' for each in drains)} s", flush=True)
    return Drain(*map(statistics.median, zip(*drains, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, help="where to write; a temporary folder by default")
    parser.add_argument("--mib", type=int, default=256, help="the state's size")
    parser.add_argument("--replacement", type=int, default=30, help="seconds for a pod to start")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with installed_cluster(args.dir) as cluster:
        ours = measure(cluster, args, "handover")
        plain = measure(cluster, args, "at-once", handoverTimeout="0s")
    ratio, bound = ours.pause / plain.pause, 1.5 * (ours.save + ours.load) + 1
    print(f"Median pause: {ours.pause:.2f} s, and {plain.pause:.2f} s with handoverTimeout: 0s")
    print(f"Save {ours.save:.2f} s, load {ours.load:.2f} s")
    print(f"1/{1 / ratio:.1f} of the other, target 1/20: {'met' if ratio <= TARGET else 'MISSED'}")
    print(
        f"1.5 x (save + load) + 1 s is {bound:.2f} s: {'met' if ours.pause <= bound else 'MISSED'}"
    )


if __name__ == "__main__":
    main()
