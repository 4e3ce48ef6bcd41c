"""Compares the time lost to a node loss each minute with torchrun and periodic DCP saves.

    python -m benchmarks.goodput --plot goodput.png

Both run at once, a quarter of a minute apart so that their restarts do not share the cores.
"""

import argparse
import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.paced.journal import lost_seconds, repeated, step_seconds
from benchmarks.paced.on_laststep import OnLaststep, installed_cluster
from benchmarks.paced.on_torchrun import OnTorchrun

NOTICE_SECONDS, REPLACEMENT_SECONDS, UNANNOUNCED_EVERY = 30, 20, 5
TRIAL_SECONDS, TRIAL_INTERVAL_SECONDS = 24, 2
OFFSET_SECONDS = 15
TARGET = 1 / 3


class Run(NamedTuple):
    """The steps that one job ran, with the cost and the interval of its saves in seconds."""

    start: float
    steps: list
    save_cost: float
    interval: float


def is_announced(minute):
    """Returns whether this minute's node loss comes with a notice.

    The unannounced loss is in the middle of each five minutes, so that its whole cost is counted.
    """
    return minute % UNANNOUNCED_EVERY != UNANNOUNCED_EVERY // 2


def sleep_until(moment):
    time.sleep(max(moment - time.time(), 0))


def save_cost(job):
    """Measures how many seconds of training one periodic save costs."""
    job.save_every(TRIAL_INTERVAL_SECONDS)
    time.sleep(TRIAL_SECONDS / 4)  # The first saves are slower.
    since = time.time()
    time.sleep(TRIAL_SECONDS * 3 / 4)
    steps = job.journal.steps(since)
    saves = sum(entry["time"] > since for entry in job.journal.entries("save", 0))
    return lost_seconds(steps, steps[-1].time - steps[0].time, step_seconds(steps)) / saves


def run(job, start, minutes, seconds_between_unannounced_losses):
    """Tunes a job's save interval, takes one of its nodes each minute, and returns the Run."""
    sleep_until(start - TRIAL_SECONDS - 1)
    cost = max(save_cost(job), 0.001)
    interval = math.sqrt(2 * cost * seconds_between_unannounced_losses)  # Young's optimum
    job.save_every(interval)
    for minute in range(minutes):
        begins = start + 60 * minute
        sleep_until(begins)
        job.choose(minute % 2)
        if is_announced(minute):
            job.warn(NOTICE_SECONDS)
        sleep_until(begins + NOTICE_SECONDS)
        job.lose()
        sleep_until(begins + 59)
        job.recycle()
    sleep_until(start + 60 * minutes)
    return Run(start, job.journal.steps(start, start + 60 * minutes), cost, interval)


def report(runs, minutes):
    seconds, lost = 60 * minutes, {}
    print(f"{'':24}{'save costs':>12}{'interval':>10}{'repeated':>10}{'lost':>9}{'goodput':>9}")
    for name, each in runs.items():
        lost[name] = lost_seconds(each.steps, seconds, step_seconds(each.steps))
        print(
            f"{name:24}{each.save_cost:10.3f} s{each.interval:8.1f} s{repeated(each.steps):10}"
            f"{lost[name]:7.1f} s{1 - lost[name] / seconds:9.1%}"
        )
    ours, peer = lost.values()
    verdict = "met" if ours / peer <= TARGET else "MISSED"
    print(f"{ours / peer:.2f} of the peer's lost time, target {TARGET:.2f}: {verdict}")


def plot(runs, minutes, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for minute in range(minutes):
        color, style = ("0.8", "-") if is_announced(minute) else ("tab:red", ":")
        label = "node lost, " + ("after a notice" if is_announced(minute) else "unannounced")
        first = minute in (0, UNANNOUNCED_EVERY // 2)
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
    args = parser.parse_args()
    with (
        installed_cluster(args.dir) as cluster,
        OnLaststep(cluster, "job", args.mib, REPLACEMENT_SECONDS) as ours,
        OnTorchrun(cluster.volume.path / "peer", args.mib, REPLACEMENT_SECONDS) as peer,
        ThreadPoolExecutor() as pool,
    ):
        start = time.time() + TRIAL_SECONDS + 1
        started = {
            "laststep": pool.submit(run, ours, start, args.minutes, 60 * UNANNOUNCED_EVERY),
            "torchrun and DCP": pool.submit(run, peer, start + OFFSET_SECONDS, args.minutes, 60),
        }
        runs = {name: each.result() for name, each in started.items()}
    report(runs, args.minutes)
    if args.plot:
        plot(runs, args.minutes, args.plot)


if __name__ == "__main__":
    main()
