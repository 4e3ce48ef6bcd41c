"""From a SIGTERM until all ranks are at the sync step, beside JAX's preemption sync, in one run.

    python -m benchmarks.sync

Four workers take steps of 10 ms in lockstep, and each in turn gets the signal. Ours have a sidecar
each, and agree through a real etcd. The signals are spread evenly over one second, the period at
which JAX polls for them.
"""

import argparse
import itertools
import os
import signal
import statistics
import time

from benchmarks import workers

RANKS = 4
STEP_SECONDS = 0.01
WARM_UP_STEPS = 10
TARGET = 0.1


def take_step(step, tell, barrier):
    time.sleep(STEP_SECONDS)
    barrier.wait()
    if step == WARM_UP_STEPS:
        tell("training")


class Arrival:
    def __init__(self, tell):
        self._tell = tell

    def save(self, checkpoint):
        self._tell((time.monotonic(), checkpoint.step))
        time.sleep(workers.PATIENCE_SECONDS)  # as a real save would, it keeps the rank here

    def load(self, checkpoint):
        raise RuntimeError("no save ever ends, so there is none to load")


def our_rank(tell, barrier):
    import laststep

    for step in laststep.join(Arrival(tell)).steps():
        take_step(step, tell, barrier)


def jax_rank(tell, barrier):
    from jax.experimental.multihost_utils import reached_preemption_sync_point

    workers.start_jax()
    for step in itertools.count():
        take_step(step, tell, barrier)
        if reached_preemption_sync_point(step):
            tell((time.monotonic(), step))
            return


def seconds_to_agree(ranks, pid, delay):
    ranks.receive()
    time.sleep(delay)
    signalled = time.monotonic()
    os.kill(pid, signal.SIGTERM)
    times, steps = zip(*ranks.receive(), strict=True)
    if len(set(steps)) != 1 or min(times) < signalled:
        raise RuntimeError(f"the ranks did not agree on a step after the signal: {steps}")
    return max(times) - signalled


def ours(job, victim, delay):
    barrier, worker = workers.FORKS.Barrier(RANKS), job.workers[victim]
    with workers.Ranks(job.begin_attempt(), our_rank, barrier) as ranks:
        seconds = seconds_to_agree(ranks, worker.launcher.pid, delay)
    job.replace_launcher(worker)
    return seconds


def jax(victim, delay):
    barrier = workers.FORKS.Barrier(RANKS)
    with workers.Ranks([{}] * RANKS, jax_rank, barrier) as ranks:
        return seconds_to_agree(ranks, ranks.processes[victim].pid, delay)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--signals", type=int, default=24, help="for each of the two")
    args = parser.parse_args()
    if args.signals < 1:
        parser.error("--signals must be at least 1")
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    workers.preload("jax.experimental.multihost_utils")
    times = {"laststep": [], "JAX": []}
    with workers.Job(RANKS) as job:
        for number in range(args.signals):
            victim, delay = number % RANKS, (number + 0.5) / args.signals
            times["laststep"].append(ours(job, victim, delay))
            times["JAX"].append(jax(victim, delay))
    print(f"{f'ms, {args.signals} signals':36}{'median':>8}{'least':>8}{'most':>8}")
    for name, values in times.items():
        cells = (f"{pick(values) * 1000:8.0f}" for pick in (statistics.median, min, max))
        print(f"{name:36}" + "".join(cells))
    ratio = statistics.median(times["laststep"]) / statistics.median(times["JAX"])
    print(f"\n{'laststep':36}{'ratio':>8}{'target':>8}")
    verdict = "met" if ratio <= TARGET else "MISSED"
    print(f"{'to the sync step / JAX':36}{ratio:8.3f}{TARGET:8}  {verdict}")


if __name__ == "__main__":
    main()
