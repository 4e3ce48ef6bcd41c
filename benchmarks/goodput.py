"""Compares what a node loss each minute costs under laststep, torchrun with DCP, and torchft.

    python -m benchmarks.goodput --plot goodput.png
    python -m benchmarks.goodput --tools laststep --layout fsdp2 --unannounced-every 1 --spares 1

The jobs run at once, and lose their nodes at different times, so that their restarts do not share
the cores. Before the first loss, the same trainer runs beside them with no tool. Its mean step time
is the measure of the cost in a calm run, and of goodput. At the end it runs again without its
pauses, to give the weights of an undisturbed run.

A node that laststep loses answers no packet, so the benchmark has a network namespace of its own.
torchft needs `make .tools/stacks/torchft`.
"""

import argparse
import contextlib
import math
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.paced.journal import (
    lost_seconds,
    mean_step_seconds,
    recovery,
    step_seconds,
)
from benchmarks.paced.on_laststep import OnLaststep, installed_cluster
from benchmarks.paced.on_no_tool import OnNoTool
from benchmarks.paced.on_torchft import OnTorchft
from benchmarks.paced.shape import LAYOUTS, WORKERS, Shape
from tests.e2e.harness import links
from tests.support.wait import until

TOOLS = {"laststep": LAYOUTS, "torchrun": ("ddp", "hsdp", "fsdp2"), "torchft": ("ddp",)}
"""The layouts that the benchmark can run under each tool."""
SHARDED_STEP_SECONDS = 2.0
"""A step in which state without a replica can be copied to a peer, at every step."""
WARM_UP_SECONDS, WARM_UP_STEPS = 12, 6
TARGET = 1 / 6


class Run(NamedTuple):
    """What one job did from its first loss's period to its last."""

    start: float
    steps: list
    recoveries: list
    """For each unannounced loss, the finished steps lost and the seconds to the next step."""
    dropped: int
    """The batches that steps went without, and those whose gradients were thrown away."""
    missing: int
    """The first of those two numbers."""
    last: dict
    """Each rank's journal entry for the last step."""


def is_announced(loss, every):
    """Returns whether the node loss with this number comes with a notice.

    The unannounced loss is in the middle of each `every` losses, so that its whole cost counts.
    """
    return loss % every != every // 2


def sleep_until(moment):
    time.sleep(max(moment - time.time(), 0))


def make_job(tool, stack, folder, args):
    """Returns the job of one tool, which starts when it is entered."""
    common = args.shape, args.mib, args.replacement
    if tool == "laststep":
        cluster = stack.enter_context(installed_cluster(folder, 3 + args.spares))
        return OnLaststep.shaped(cluster, *common, args.spares)
    if tool == "torchft":
        return OnTorchft(folder / tool, *common, args.spares)
    from benchmarks.paced.on_torchrun import OnTorchrun  # It imports PyTorch.

    return OnTorchrun(folder / tool, *common)


def tune_interval(job, since, period):
    """Has torchrun's job save at Young's optimum, from what its saves have cost since then."""
    steps = job.journal.steps(since)
    saves = sum(entry["time"] > since for entry in job.journal.entries("save", 0))
    lost = lost_seconds(steps, steps[-1].time - steps[0].time, step_seconds(steps))
    job.save_every(math.sqrt(2 * max(lost / max(saves, 1), 0.001) * period))


def measure_calm(jobs, plain, args):
    """Returns the mean step time with no tool, and by how much each tool's exceeds it."""
    warm_up = max(WARM_UP_SECONDS, WARM_UP_STEPS * args.shape.step_seconds)
    time.sleep(warm_up)
    if peer := jobs.get("torchrun"):
        tune_interval(peer, time.time() - warm_up * 3 / 4, args.period)  # First saves are slower.
    since = time.time()
    time.sleep(max(args.calm_seconds, 3 * args.shape.step_seconds))
    window = since, time.time()
    pace = mean_step_seconds(plain.journal.steps(*window))
    means = {tool: mean_step_seconds(job.journal.steps(*window)) for tool, job in jobs.items()}
    return pace, {tool: mean / pace - 1 for tool, mean in means.items()}


def run(job, start, args):
    """Takes one of a job's nodes in each period, and returns the Run."""
    surprises, notice_seconds = [], args.period // 2
    for loss in range(args.losses):
        begins, announced = start + args.period * loss, is_announced(loss, args.unannounced_every)
        sleep_until(begins)
        job.choose(loss % WORKERS)
        if announced:
            job.warn(notice_seconds)
        sleep_until(begins + notice_seconds)
        if not announced:
            time.sleep(random.uniform(0, args.shape.step_seconds))
            surprises.append(time.time())
        job.lose()
        sleep_until(begins + args.period - 1)
        job.recycle()
    sleep_until(end := start + args.period * args.losses)
    return read_run(job.journal, start, end, surprises)


def read_run(journal, start, end, surprises):
    steps, entries = journal.steps(start, end), journal.entries("step")
    within = [each for each in entries if start <= each["time"] <= end]
    missing = sum({e["step"]: WORKERS - e.get("batches", WORKERS) for e in within}.values())
    discarded = sum(start <= each["time"] <= end for each in journal.entries("discarded"))
    last = {each["rank"]: each for each in entries if each["step"] == steps[-1].count}
    recoveries = [recovery(entries, moment) for moment in surprises]
    return Run(start, steps, recoveries, missing + discarded, missing, last)


def undisturbed_weights(folder, args, steps):
    """Returns the checksums of a run with no tool up to `steps`, by rank and step."""
    with OnNoTool(folder / "undisturbed", args.shape._replace(step_seconds=0), args.mib) as job:
        until(lambda: job.journal.steps()[-1].count > steps + 1, timeout=600)
    return {(e["rank"], e["step"]): e["weights"] for e in job.journal.entries("step")}


def report(runs, pace, calm_costs, weights, seconds):
    print(f"With no tool, a step takes {pace * 1000:.1f} ms.")
    columns = "calm cost", "time lost", "goodput", "in batches", "dropped", "weights"
    print(f"{'':10}" + "".join(f"{column:>12}" for column in columns))
    lost = {tool: lost_seconds(each.steps, seconds, pace) for tool, each in runs.items()}
    for tool, each in runs.items():
        goodput = 1 - lost[tool] / seconds
        in_batches = goodput - each.missing / WORKERS * pace / seconds
        # A spare of torchft's has a rank that the undisturbed run lacks.
        known = [e for e in each.last.values() if (e["rank"], e["step"]) in weights]
        same = known and all(e["weights"] == weights[e["rank"], e["step"]] for e in known)
        print(
            f"{tool:10}{calm_costs[tool]:12.1%}{lost[tool]:10.1f} s{goodput:12.1%}"
            f"{in_batches:12.1%}{each.dropped:12}{'the same' if same else 'DIFFER':>12}"
        )
    print("At each unannounced loss, the finished steps lost and the time to the next step:")
    for tool, each in runs.items():
        cells = (f"{pair[0]} in {pair[1]:.1f} s" if pair else "NO STEP" for pair in each.recoveries)
        print(f"{tool:10}{', '.join(cells)}")
    if {"laststep", "torchrun"} <= lost.keys():
        ratio = lost["laststep"] / lost["torchrun"]
        verdict = "met" if ratio <= TARGET else "MISSED"
        print(f"{ratio:.2f} of torchrun's lost time, target {TARGET:.2f}: {verdict}")


def plot(runs, pace, args):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, every = figure.subplots(), args.unannounced_every
    for loss in range(args.losses):
        announced = is_announced(loss, every)
        color, style = ("0.8", "-") if announced else ("tab:red", ":")
        label = "node lost, " + ("after a notice" if announced else "unannounced")
        first, minute = loss in (0, every // 2), (loss + 0.5) * args.period / 60
        axes.axvline(minute, color=color, linestyle=style, label=label if first else None)
    for tool, each in runs.items():
        times = [(step.time - each.start) / 60 for step in each.steps]
        counts = [step.count - each.steps[0].count for step in each.steps]
        label = {"torchrun": "torchrun and DCP"}.get(tool, tool)
        label += f", {each.dropped} batches dropped" if each.dropped else ""
        axes.step(times, counts, where="post", label=label)
    minutes = args.losses * args.period / 60
    calm = 60 * minutes / pace
    axes.plot([0, minutes], [0, calm], color="black", linewidth=0.6, label="undisturbed")
    axes.set(xlabel="minutes", ylabel="steps", xlim=(0, minutes), ylim=(0, calm))
    axes.legend(loc="upper left", framealpha=1)
    figure.savefig(args.plot, dpi=110)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--calm-seconds", type=float, default=30, help="for how long to measure the calm run")
    add("--dir", type=Path, help="where to write; a temporary folder by default")
    add("--layout", choices=LAYOUTS, default="ddp")
    add("--mib", type=int, default=64, help="the state's size")
    add("--minutes", type=float, default=10)
    add("--period", type=int, default=60, help="seconds between losses; a notice gives half")
    add("--plot", type=Path, help="draw the run into this file")
    add("--replacement", type=int, default=20, help="seconds for a new node to start")
    add("--spares", type=int, default=0, help="hot spares for laststep and torchft")
    add("--step-seconds", type=float, help=f"0.1, or {SHARDED_STEP_SECONDS} for fsdp2 and jax")
    add("--tools", nargs="+", choices=TOOLS, help="by default all that can run the layout")
    add("--unannounced-every", type=int, default=5, metavar="N", help="1 for no notice at all")
    args = parser.parse_args()
    able = [tool for tool, layouts in TOOLS.items() if args.layout in layouts]
    args.tools = args.tools or able
    if not set(args.tools) <= set(able):
        parser.error(f"--layout {args.layout} runs only with --tools {' '.join(able)}")
    usual = SHARDED_STEP_SECONDS if args.layout in ("fsdp2", "jax") else Shape().step_seconds
    args.shape = Shape(args.layout, args.step_seconds or usual)
    args.losses = max(round(60 * args.minutes / args.period), 1)
    return args


def main():
    args = parse_arguments()
    if not links.has_own_network():
        command = links.in_own_network(sys.executable, "-m", __spec__.name, *sys.argv[1:])
        os.execvp(command[0], command)
    with tempfile.TemporaryDirectory(dir=args.dir) as directory:
        folder = Path(directory)
        with contextlib.ExitStack() as stack:
            jobs = {t: stack.enter_context(make_job(t, stack, folder, args)) for t in args.tools}
            with OnNoTool(folder / "plain", args.shape, args.mib) as plain:
                pace, calm_costs = measure_calm(jobs, plain, args)
            if ours := jobs.get("laststep"):
                print(f"laststep's protection: {ours.status.get('lossProtection')}", flush=True)
            starts = [time.time() + args.period / 6 * index for index in range(len(jobs))]
            with ThreadPoolExecutor() as pool:
                results = pool.map(run, jobs.values(), starts, [args] * len(jobs))
                runs = dict(zip(jobs, results, strict=True))
        weights = undisturbed_weights(folder, args, max(r.steps[-1].count for r in runs.values()))
    report(runs, pace, calm_costs, weights, args.period * args.losses)
    if args.plot:
        plot(runs, pace, args)


if __name__ == "__main__":
    main()
