"""Compares the time lost to a node loss each minute with torchrun and periodic DCP saves.

    python -m benchmarks.goodput --plot goodput.png

Both run at once, a quarter of a minute apart so that their restarts do not share the cores. A
lost node answers no packet, so the benchmark runs in a network namespace of its own.
"""

import argparse
import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.paced.journal import lost_seconds, repeated, step_seconds
from benchmarks.paced.on_laststep import OnLaststep, installed_cluster
from benchmarks.paced.on_torchrun import OnTorchrun
from tests.e2e.harness import links

NOTICE_SECONDS, REPLACEMENT_SECONDS = 30, 20
TRIAL_SECONDS, TRIAL_INTERVAL_SECONDS = 24, 2
OFFSET_SECONDS = 15
TARGET = 1 / 6


class Run(NamedTuple):
    """The steps that one job ran, and the times at which it lost a node without a notice."""

    start: float
    steps: list
    calm_cost: float
    """The share of the time that saves took before the first loss."""
    surprises: list


def is_announced(minute, every):
    """Returns whether this minute's node loss comes with a notice.

    The unannounced loss is in the middle of each `every` minutes, so that its whole cost counts.
    """
    return minute % every != every // 2


def sleep_until(moment):
    time.sleep(max(moment - time.time(), 0))


def calm_cost(job):
    """Measures the share of the time that a job's saves cost, and how many it makes a second."""
    time.sleep(TRIAL_SECONDS / 4)  # The first saves are slower.
    since = time.time()
    time.sleep(TRIAL_SECONDS * 3 / 4)
    steps = job.journal.steps(since)
    seconds = steps[-1].time - steps[0].time
    saves = sum(entry["time"] > since for entry in job.journal.entries("save", 0))
    return lost_seconds(steps, seconds, step_seconds(steps)) / seconds, saves / seconds


def run_peer(job, start, args):
    """Has torchrun's job save at Young's optimum for a loss each minute, and then runs it."""
    sleep_until(start - TRIAL_SECONDS - 1)
    job.save_every(TRIAL_INTERVAL_SECONDS)
    share, rate = calm_cost(job)
    cost = max(share / rate, 0.001)
    job.save_every(interval := math.sqrt(2 * cost * 60))
    return run(job, start, args, cost / interval)


def run_ours(job, start, args):
    """Runs laststep's job with the default settings for saves."""
    sleep_until(start - TRIAL_SECONDS - 1)
    return run(job, start, args, calm_cost(job)[0])


def run(job, start, args, cost):
    """Takes one of a job's nodes each minute, and returns the Run."""
    surprises = []
    for minute in range(args.minutes):
        begins, announced = start + 60 * minute, is_announced(minute, args.unannounced_every)
        sleep_until(begins)
        job.choose(minute % 2)
        if announced:
            job.warn(NOTICE_SECONDS)
        sleep_until(begins + NOTICE_SECONDS)
        surprises += [] if announced else [time.time()]
        job.lose()
        sleep_until(begins + 59)
        job.recycle()
    sleep_until(end := start + 60 * args.minutes)
    return Run(start, job.journal.steps(start, end), cost, surprises)


def recoveries(steps, surprises):
    """Yields the seconds from each unannounced loss to the next attempt's first step."""
    for moment in surprises:
        lost = next(step.attempt for step in reversed(steps) if step.time < moment)
        yield next((s.time - moment for s in steps if s.attempt > lost), math.inf)


def report(runs, minutes):
    seconds, lost = 60 * minutes, {}
    print(f"{'':24}{'saves cost':>12}{'repeated':>10}{'lost':>9}{'goodput':>9}  to the next step")
    for name, each in runs.items():
        lost[name] = lost_seconds(each.steps, seconds, step_seconds(each.steps))
        waits = ", ".join(f"{wait:.1f}" for wait in recoveries(each.steps, each.surprises))
        print(
            f"{name:24}{each.calm_cost:12.1%}{repeated(each.steps):10}"
            f"{lost[name]:7.1f} s{1 - lost[name] / seconds:9.1%}  {waits} s"
        )
    ours, peer = lost.values()
    verdict = "met" if ours / peer <= TARGET else "MISSED"
    print(f"{ours / peer:.2f} of the peer's lost time, target {TARGET:.2f}: {verdict}")


def plot(runs, minutes, every, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for minute in range(minutes):
        announced = is_announced(minute, every)
        color, style = ("0.8", "-") if announced else ("tab:red", ":")
        label = "node lost, " + ("after a notice" if announced else "unannounced")
        first = minute in (0, every // 2)
        loss = minute + NOTICE_SECONDS / 60
        axes.axvline(loss, color=color, linestyle=style, label=label if first else None)
    for name, each in runs.items():
        times = [(step.time - each.start) / 60 for step in each.steps]
        counts = [step.count - each.steps[0].count for step in each.steps]
        axes.step(times, counts, where="post", label=name)
    calm = 60 * minutes / step_seconds(runs["laststep"].steps)
    axes.plot([0, minutes], [0, calm], color="black", linewidth=0.6, label="undisturbed")
    axes.set(xlabel="minutes", ylabel="steps", xlim=(0, minutes), ylim=(0, calm))
    axes.legend(loc="upper left", framealpha=1)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, help="where to write; a temporary folder by default")
    parser.add_argument("--mib", type=int, default=64, help="the state's size")
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--plot", type=Path, help="draw the run into this file")
    parser.add_argument("--spares", type=int, default=0, help="laststep's hot spares")
    parser.add_argument(
        "--unannounced-every", type=int, default=5, metavar="N", help="1 for no notice at all"
    )
    args = parser.parse_args()
    if not links.has_own_network():
        command = links.in_own_network(sys.executable, "-m", __spec__.name, *sys.argv[1:])
        os.execvp(command[0], command)
    checkpoint = {"path": "/shared/job/checkpoints", "keep": 2}
    with (
        installed_cluster(args.dir, 3 + args.spares) as cluster,
        OnLaststep(
            cluster, "job", args.mib, REPLACEMENT_SECONDS, checkpoint=checkpoint, spares=args.spares
        ) as ours,
        OnTorchrun(cluster.volume.path / "peer", args.mib, REPLACEMENT_SECONDS) as peer,
        ThreadPoolExecutor() as pool,
    ):
        start = time.time() + TRIAL_SECONDS + 1
        started = {
            "laststep": pool.submit(run_ours, ours, start, args),
            "torchrun and DCP": pool.submit(run_peer, peer, start + OFFSET_SECONDS, args),
        }
        runs = {name: each.result() for name, each in started.items()}
    report(runs, args.minutes)
    if args.plot:
        plot(runs, args.minutes, args.unannounced_every, args.plot)


if __name__ == "__main__":
    main()
