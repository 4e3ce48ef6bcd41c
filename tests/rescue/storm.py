"""Strikes a real DDP job with faults that come without a notice, each at a random point of a step.

    python -m tests.rescue.storm --faults 300

The job has a real control plane, and a network namespace in which a lost node answers no packet.
The run exits 0 if no single fault has cost a step that all ranks had finished, and every rank ends
with the state of an undisturbed run.
"""

import argparse
import collections
import contextlib
import os
import random
import secrets
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist

from benchmarks.paced.on_laststep import PRELOAD, OnLaststep, installed_cluster
from tests.e2e.harness import links
from tests.e2e.harness.background import watching
from tests.pytorch.ranks import run_ranks
from tests.rescue.models import Training

WORKERS = 3
STEP_SECONDS = 0.05
WARM_STEPS = 6
"""The steps of an attempt before its fault. Partners know each other's pieces after the second."""
WEIGHTS = {"kill": 86, "power cut": 8, "partition": 3, "two nodes": 2, "freeze": 1}


def progress(job, attempt):
    """Returns the step that an attempt resumed and the steps that all its ranks have finished."""
    texts = [path.read_text() for path in job.folder.glob(f"progress-{attempt}-*")]
    pairs = [tuple(map(int, text.split())) for text in texts if text]
    return min(pairs) if len(pairs) == WORKERS else None


def is_prepared(records):
    reports = records.member_reports()
    return all(r.token == records.attempt.token and r.rescue and r.rescue.is_ready for r in reports)


def await_training(job, records, attempt):
    """Returns the step that the attempt resumed, once it is prepared for a fault."""
    job.until(lambda: (now := progress(job, attempt)) and now[1] >= now[0] + WARM_STEPS)
    assert records.wait_for(is_prepared, job.cluster.patience)
    return progress(job, attempt)[0]


def rank_process(job, worker):
    """Returns a worker's rank. Its environment does not show it, since it was forked."""
    for process in job.cluster.processes(job.pod_name(worker), "trainer"):
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if descriptor.readlink().name.startswith("progress-"):
                    return process
    raise LookupError(f"worker {worker} has no rank")


@contextlib.contextmanager
def fault(job, kind, draws):
    """Strikes at a random moment, and brings the lost nodes back after the block."""
    workers = draws.sample(range(WORKERS), 2 if kind == "two nodes" else 1)
    nodes = [job.cluster.node(job.node(worker)) for worker in workers]
    rank = rank_process(job, workers[0])
    time.sleep(draws.uniform(0, STEP_SECONDS))
    with contextlib.ExitStack() as lost:
        if kind in ("kill", "freeze"):
            rank.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        else:
            for node in nodes:
                lost.enter_context(node.disconnected())
            for node in nodes if kind != "partition" else ():
                lost.callback(node.power_on)
                node.power_off()
        yield


def undisturbed(steps):
    """Trains without laststep's job, and returns this rank's ending."""
    training = Training("ddp")
    batches = training.batches()
    for _ in range(steps):
        training.step(next(batches))
    dist.barrier()
    return f"{steps} {training.digest()}"


def strike(job, records, faults, draws):
    """Returns the finished steps that each fault has cost, by the kind of fault."""
    costs = collections.defaultdict(list)
    await_training(job, records, 1)
    for attempt, kind in enumerate(draws.choices([*WEIGHTS], WEIGHTS.values(), k=faults), 1):
        with fault(job, kind, draws):
            resumed = await_training(job, records, attempt + 1)
        costs[kind].append(max(progress(job, attempt)[1] - resumed, 0))
        print(f"{attempt}: {kind} before step {resumed + 1} cost {costs[kind][-1]}", flush=True)
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    args = parser.parse_args()
    if not links.has_own_network():
        command = links.in_own_network(sys.executable, "-m", __spec__.name, *sys.argv[1:])
        os.execvp(command[0], command)
    print(f"seed {args.seed}", flush=True)
    checkpoint = {"path": "/shared/job/checkpoints", "keep": 2, "rescue": "Always"}
    spec = {"workers": WORKERS, "checkpoint": checkpoint, "maxFailures": args.faults}
    # A kill that counts as a failure would soon cost a new pod, and most of the run's time.
    spec |= {"exitCodes": {"free": [137]}, "preload": [*PRELOAD, "torch.distributed.fsdp"]}
    with installed_cluster(None, nodes=WORKERS + 2) as cluster:
        job = OnLaststep(cluster, "job", 0, 0, "tests.rescue.storm_trainer", **spec)
        (job.folder / "delay").write_text("0")
        job.apply()
        with watching(job) as records:
            costs = strike(job, records, args.faults, random.Random(args.seed))
        (job.folder / "finish").touch()
        steps = job.await_phase("Succeeded")["step"]
        endings = [(job.folder / f"end-{rank}").read_text() for rank in range(WORKERS)]
    for kind, lost in costs.items():
        print(f"{kind}: {len(lost)} faults, of which {sum(map(bool, lost))} cost {sum(lost)} steps")
    is_exact = endings == run_ranks(WORKERS, undisturbed, steps)
    print(f"after {steps} steps, the state is {'that' if is_exact else 'NOT that'} of a calm run")
    has_lost = any(any(lost) for kind, lost in costs.items() if kind != "two nodes")
    sys.exit(0 if is_exact and not has_lost else 1)


if __name__ == "__main__":
    main()
