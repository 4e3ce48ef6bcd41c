"""Counts the failure detector's false alarms under pauses and brief faults, and times real cuts.

Each node is a network namespace with one detector. One at a time, a detector is stopped with
SIGSTOP for up to 20 s, or a link drops all packets for under a second. An alarm by even one
detector counts, though the operator acts only on two.
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import time

import psutil

from tests.support.network import Network
from tests.support.prober import Prober

NODES = 4
MAX_PAUSE_SECONDS = 20.0
MAX_FAULT_SECONDS = 1.0
CUTS = 20


def disturb(network, probers, seconds, rng):
    """Pauses detectors and cuts links for `seconds`, and prints the counts every minute."""
    start = printed = time.monotonic()
    pauses, faults = 0, []
    while (now := time.monotonic()) < start + seconds:
        paused = rng.choice(probers).process
        paused.send_signal(signal.SIGSTOP)
        pauses += 1
        end = now + rng.uniform(0.1, MAX_PAUSE_SECONDS)
        while time.monotonic() < end:
            node, cut_at = rng.randrange(NODES), time.monotonic()
            network.cut(node)
            time.sleep(rng.uniform(0.05, MAX_FAULT_SECONDS))
            network.restore(node)
            faults.append(time.monotonic() - cut_at)
            # Faults with no probe between them are one long fault.
            time.sleep(rng.uniform(1, 4))
        paused.send_signal(signal.SIGCONT)
        if (now := time.monotonic()) > min(printed + 60, start + seconds):
            printed = now
            print(
                f"{(now - start) / 60:5.1f} min: {sum(len(p.alarms) for p in probers)} alarms, "
                f"{pauses} pauses, {len(faults)} faults of up to {max(faults):.2f} s, "
                f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores",
                flush=True,
            )


def time_cut(network, probers, node):
    """Cuts a node's link, and returns the seconds until a second witness has noticed."""
    witnesses = [prober for number, prober in enumerate(probers) if number != node]
    cut_at = time.monotonic()
    network.cut(node)
    for prober in witnesses:
        prober.until(lambda prober=prober: node in prober.silent)
    network.restore(node)
    for prober in probers:
        prober.await_rounds(2)
        prober.until(lambda prober=prober: not prober.silent)
    return sorted(prober.alarms[-1][0] for prober in witnesses)[1] - cut_at


def cpu_seconds(probers):
    return sum(sum(psutil.Process(prober.process.pid).cpu_times()[:2]) for prober in probers)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.false_alarms", description=__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--load", type=int, default=0, help="how many busy processes to run")
    parser.add_argument("--cuts", type=int, default=CUTS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with Network(NODES) as network, contextlib.ExitStack() as stack:
        probers = [stack.enter_context(Prober(network, n, NODES)) for n in range(NODES)]
        for _ in range(options.load):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        for prober in probers:
            prober.await_rounds(3)
        start, used = time.monotonic(), cpu_seconds(probers)
        disturb(network, probers, 60 * options.minutes, rng)
        share = (cpu_seconds(probers) - used) / (time.monotonic() - start) / NODES
        print(f"false alarms: {sum(len(prober.alarms) for prober in probers)}")
        print(f"CPU of one detector: {share:.2%} of a core", flush=True)
        times = []
        for _ in range(options.cuts):
            time.sleep(rng.uniform(1, 2))
            times.append(time_cut(network, probers, rng.randrange(NODES)))
        print(
            f"{len(times)} cuts noticed by two nodes after: least {min(times):.2f} s, "
            f"median {statistics.median(times):.2f} s, most {max(times):.2f} s"
        )


if __name__ == "__main__":
    main()
