"""Injects random faults into a real DDP job, on a real control plane with a three-member etcd.

Three quarters of the faults go to a job that saves to a volume, and the rest to a job that saves to
a bucket. The run exits 0 if neither job hangs, no checkpoint is torn, no step is lost that a
process or the storage still held, no interruption counts as a failure, and the final weights equal
those of a run without faults. A seed repeats the random choices, but not the timing.
"""

import argparse
import collections
import os
import random
import secrets
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

from tests.chaos.faults import MAY_COUNT_AS_FAILURES, WEIGHTS
from tests.chaos.job import WORKERS, DdpJob
from tests.chaos.phases import PHASES
from tests.chaos.storage import SharedVolume, bucket
from tests.chaos.storm import RECOVERY_SECONDS, FaultInjector, Violation
from tests.e2e.harness.background import watching
from tests.e2e.harness.process_cluster import process_cluster
from tests.e2e.harness.sandbox import CHECKOUT


def print_table(injected):
    """Prints how many faults of each kind were injected in each phase."""
    table = Table("fault", *PHASES, "all", box=None)
    for title, kinds in [*((kind, [kind]) for kind in WEIGHTS), ("all", WEIGHTS)]:
        counts = [sum(injected[kind, phase] for kind in kinds) for phase in PHASES]
        table.add_row(title, *map(str, [*counts, sum(counts)]))
    Console(width=100).print(table)


def run_jobs(cluster, directory, faults, seed):
    """Shares the faults between a job on a volume and a job in a bucket, and runs both."""
    operators = [cluster.operator, cluster.add_operator()]
    draws, injected, in_bucket = random.Random(seed), collections.Counter(), faults // 4
    try:
        run_job(cluster, SharedVolume(cluster), operators, faults - in_bucket, draws, injected)
        if in_bucket:
            with bucket(directory / "minio") as storage:
                run_job(cluster, storage, operators, in_bucket, draws, injected)
    finally:
        print_table(injected)


def run_job(cluster, storage, operators, faults, draws, injected):
    """Runs one job through `faults` faults, checks the outcome, and adds them to `injected`."""
    print(f"{faults} faults for the job with its checkpoints in a {storage.name}", flush=True)
    job = DdpJob(cluster, storage.name, storage).apply()
    with watching(job) as records:
        injector = FaultInjector(job, records, operators, draws)
        try:
            injector.run(faults)
        finally:
            injected.update(injector.injected)
    job.stop()
    status = job.await_phase("Succeeded")
    injector.check_checkpoints()
    kills = sum(n for (kind, _), n in injector.injected.items() if kind in MAY_COUNT_AS_FAILURES)
    print("{step} steps, {attempts} attempts, {preemptions} preemptions".format(**status))
    print(f"{status['failures']} failures, for {kills} kills of a rank or a launcher")
    print(f"{injector.check_losses()} attempts were ended with all ranks alive, and lost no step")
    waits = injector.recovery_seconds
    print(
        f"from a burst's end to a new commit: {statistics.median(waits):.1f} s in the median, "
        f"{max(waits):.1f} s at most, over {len(waits)} bursts"
    )
    if status["failures"] > kills:
        raise Violation("an interruption was counted as a failure")

    calm = DdpJob(cluster, f"calm-{storage.name}", steps=status["step"]).apply()
    calm.await_phase("Succeeded")
    print(f"weights: {job.weights()[0]}\n   calm: {calm.weights()[0]}")
    if job.weights() != calm.weights():
        raise Violation(f"the weights differ: {job.weights()} and {calm.weights()}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="how many (default: 200)")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    options = parser.parse_args()
    if options.faults < 1:
        parser.error("--faults must be at least 1")
    os.environ["PATH"] = f"{CHECKOUT}/.tools/bin{os.pathsep}{os.environ['PATH']}"
    directory, started = Path(tempfile.mkdtemp(prefix="laststep-chaos-")), time.monotonic()
    print(f"seed {options.seed}; logs are in {directory}, and stay if a check fails", flush=True)
    with process_cluster(directory, nodes=WORKERS + 2) as cluster:
        cluster.install()
        cluster.begin()
        cluster.patience = RECOVERY_SECONDS
        try:
            run_jobs(cluster, directory, options.faults, options.seed)
        except (Violation, TimeoutError, RuntimeError) as error:
            report = directory / "report.txt"
            report.write_text("".join(f"=== {a}\n{b}\n" for a, b in cluster.describe()))
            sys.exit(f"FAILED: {error}\nThe job, its events and its logs are in {report}")
    shutil.rmtree(directory)
    print(f"passed: {options.faults} faults in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
