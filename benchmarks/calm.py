"""Compares an undisturbed job's throughput with that of the same script without laststep.

    python -m benchmarks.calm

The machine is one node with one worker. Its two DDP ranks keep two cores busy, which the sidecar,
the launcher and even etcd have to share. Both jobs exist at once and take turns of a second, while
the other is stopped, so that a slow spell of the machine hits both. etcd is never stopped, so only
its work for the job counts. Each pair of jobs is one sample, since processes differ in speed for
life. No save falls in the time measured: `benchmarks.checkpoint` has what one costs.
"""

import argparse
import itertools
import os
import signal
import statistics
import time

import psutil

from benchmarks import workers

RANKS = 2
WIDTH, LAYERS, BATCH = 512, 4, 256
WARM_UP_STEPS = 10
TURN_SECONDS = 1.0
TARGET = 0.99


def train(send_result, count, with_laststep):
    """Trains without end on one rank, and publishes its step in the shared value `count`."""
    import torch

    import laststep.torch

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    layers = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()) for _ in range(LAYERS)]
    network = torch.nn.Sequential(*itertools.chain(*layers))
    model = torch.nn.parallel.DistributedDataParallel(network)
    # Small enough that no number in the run gets so close to zero that it is slow to work with.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    batch = torch.randn(BATCH, WIDTH)
    job = with_laststep and laststep.join(laststep.torch.State(model=model, optimizer=optimizer))
    for step in job.steps() if job else itertools.count():
        optimizer.zero_grad()
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        if job:
            job.report(loss=loss)
        count.value = step
        if step == WARM_UP_STEPS:
            send_result("training")


class Contender(workers.Ranks):
    """The ranks of one job under comparison, which are stopped except during their turns.

    `helpers` are the job's sidecars and launchers, which are stopped along with the ranks.
    """

    def __init__(self, environments, helpers=()):
        self._count = workers.FORKS.RawValue("q")
        super().__init__(environments, train, self._count, bool(helpers))
        self._pids = [process.pid for process in (*self.processes, *helpers)]
        self.steps = self.seconds = 0

    def warm_up(self):
        """Waits until the ranks have run their warm-up steps, and then stops them."""
        self.receive()
        self.send(signal.SIGSTOP)

    def send(self, number):
        for pid in self._pids:
            os.kill(pid, number)

    def take_turn(self):
        """Lets the job run for one turn, and adds up its steps and its time."""
        before, began = self._count.value, time.monotonic()
        self.send(signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        self.send(signal.SIGSTOP)
        self.seconds += time.monotonic() - began
        self.steps += self._count.value - before


def processor_seconds(processes):
    return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)


def measure_pair(job, turns, ours_first):
    """Returns steps per second with and without laststep, and its share of a core per worker."""
    helpers = [each for worker in job.workers for each in (worker.sidecar, worker.launcher)]
    with Contender([{}] * RANKS) as plain:
        plain.warm_up()
        with Contender(job.begin_attempt(), helpers) as ours:
            ours.warm_up()
            before = processor_seconds(helpers)
            for contender in ((ours, plain) if ours_first else (plain, ours)) * turns:
                contender.take_turn()
            share = (processor_seconds(helpers) - before) / ours.seconds / len(job.workers)
            ours.send(signal.SIGCONT)
    if not all(report.measures.training_seconds for report in job.reports().values()):
        raise RuntimeError("the sidecars have not reported, so their cost was not measured")
    return ours.steps / ours.seconds, plain.steps / plain.seconds, share


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=9, help="more of them narrow the interval")
    parser.add_argument("--turns", type=int, default=5, help="for each job of a pair")
    parser.add_argument("--workers", type=int, choices=(1, 2), default=1, help="on these cores")
    args = parser.parse_args()
    if args.pairs < 2 or args.turns < 2:
        parser.error("--pairs and --turns must be at least 2")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:RANKS])
    workers.preload("torch", "torch._dynamo", "laststep.torch")
    with workers.Job(args.workers, RANKS // args.workers) as job:
        pairs = [measure_pair(job, args.turns, number % 2) for number in range(args.pairs)]
    ours, plain, shares = zip(*pairs, strict=True)
    print(f"{f'steps a second, {args.pairs} pairs':36}{'mean':>8}{'least':>8}{'most':>8}")
    for name, values in ("with laststep", ours), ("without", plain):
        cells = (f"{pick(values):8.2f}" for pick in (statistics.mean, min, max))
        print(f"{name:36}" + "".join(cells))
    print(f"A sidecar and its launcher took {statistics.mean(shares):.2%} of a core.")
    ratios = [a / b for a, b in zip(ours, plain, strict=True)]
    ratio = statistics.mean(ratios)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    verdict = "met" if ratio >= TARGET else "MISSED"
    caveat = ", within the noise" if abs(ratio - TARGET) < 2 * error else ""
    print(f"\n{'laststep':36}{'ratio':>8}{'std. error':>12}{'target':>8}")
    print(f"{'throughput / without':36}{ratio:8.3f}{error:12.3f}{TARGET:8}  {verdict}{caveat}")


if __name__ == "__main__":
    main()
