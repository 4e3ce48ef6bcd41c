"""Times a restart, from `kill -9` of a rank to the next step, beside torchrun and a bare fork.

    python -m benchmarks.restart

laststep runs two pods of one rank each, under the real operator, API server and etcd, on the
process nodes of the end-to-end tests. torchrun runs both ranks under one agent, its easiest case.
The launchers run one after another, so that none takes cores from another. Linux only.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from laststep_operator.plan.pods.pod_set import FAILURES_TO_AVOID_A_NODE
from tests.e2e.harness.jobs import PlainJob
from tests.e2e.harness.process_cluster import process_cluster
from tests.e2e.harness.sandbox import innermost_pid
from tests.support import children
from tests.support.wait import until

TRAINER = Path(__file__).with_name("restart_trainer.py")
FLOOR = Path(__file__).with_name("restart_floor.py")
PRELOAD = ["torch", "torch._dynamo", "laststep.torch"]
RANKS = 2
# A job leaves a node on which its ranks keep failing, and that is a new pod, not a restart.
KILLS_PER_JOB = RANKS * (FAILURES_TO_AVOID_A_NODE - 1)
PATIENCE_SECONDS = 120
STAGES = {
    "started": "to script",
    "connected": "rendezvous",
    "built": "build",
    "loaded": "resume",
    "stepped": "step",
}


def journal(folder, event):
    path = folder / "journal"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]


def measure(folder, find_rank, kills):
    """Returns, for each kill, the seconds until the slower rank passed each point of start-up."""

    def await_settled(attempts):
        until(lambda: len(journal(folder, "settled")) == attempts * RANKS, PATIENCE_SECONDS)
        return journal(folder, "first step")[-RANKS:]

    results = []
    ranks = await_settled(1)
    for kill in range(kills):
        [victim] = [find_rank(entry) for entry in ranks if entry["rank"] == kill % RANKS]
        killed = time.time()
        victim.kill()
        time.sleep(0.5)  # Polling now would take a core from the restart.
        ranks = await_settled(kill + 2)
        if not all(entry["step"] for entry in ranks):
            raise RuntimeError("the ranks started from step 0 instead of from a checkpoint")
        results.append({s: max(entry["times"][s] for entry in ranks) - killed for s in STAGES})
    return results


def under_a_peer(folder, command, kills, **variables):
    """Measures restarts under a launcher other than laststep, which `command` starts."""
    folder.mkdir()
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    launcher = children.spawn([sys.executable, *command, folder], folder / "log", env=environment)
    try:
        return measure(folder, lambda entry: psutil.Process(entry["pid"]), kills)
    finally:
        parent = psutil.Process(launcher.pid)
        parent.suspend()
        for process in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()


def under_torchrun(folder, kills):
    options = ["--nproc-per-node", RANKS, "--max-restarts", kills, "--monitor-interval", 0.01]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "torch.distributed.run", *rendezvous, *options, TRAINER]
    # Otherwise the store outlives the attempt, and new ranks dial the dead ones.
    return under_a_peer(folder, command, kills, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")


def under_laststep(folder, kills):
    """Measures restarts under laststep, spreading the kills over as many jobs as needed."""
    folder.mkdir()
    results = []
    with process_cluster(folder, nodes=RANKS) as cluster:
        cluster.install(store_members=1)
        cluster.begin()
        while left := kills - len(results):
            results += in_one_job(cluster, f"job-{len(results)}", min(left, KILLS_PER_JOB))
    return results


def in_one_job(cluster, name, kills):
    """Measures `kills` restarts of one TrainingJob."""
    trainer = {
        "command": ["python", f"/shared/{name}/{TRAINER.name}", f"/shared/{name}/run"],
        "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
    }
    saving = {"everySteps": 20, "keep": 3}
    job = PlainJob(cluster, name, trainer=trainer, checkpoint=saving, preload=PRELOAD)
    shutil.copy(TRAINER, job.folder)
    (job.folder / "run").mkdir()
    job.apply()

    def find_rank(entry):
        processes = cluster.processes(job.pod_name(entry["rank"]), "trainer")
        return next(each for each in processes if innermost_pid(each) == entry["pid"])

    results = measure(job.folder / "run", find_rank, kills)
    if cold := job.events("ColdStart"):
        raise RuntimeError(cold[0][1])
    job.patch(suspend=True)
    job.await_no_pods()
    return results


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=8, help="for each launcher")
    kills = parser.parse_args(arguments).kills
    if kills < 1:
        parser.error("--kills must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        results = {
            "bare fork": under_a_peer(Path(scratch, "fork"), [FLOOR], kills),
            "torchrun": under_torchrun(Path(scratch, "torchrun"), kills),
            "laststep": under_laststep(Path(scratch, "laststep"), kills),
        }
    headings = ["median", "least", "most", *STAGES.values()]
    print(f"{'seconds':12}" + "".join(f"{heading:>11}" for heading in headings))
    median = {}
    for name, restarts in results.items():
        totals = [restart["stepped"] for restart in restarts]
        median[name] = statistics.median(totals)
        ends = [statistics.median(restart[stage] for restart in restarts) for stage in STAGES]
        stages = [end - start for start, end in zip([0, *ends], ends, strict=False)]
        cells = [median[name], min(totals), max(totals), *stages]
        print(f"{name:12}" + "".join(f"{cell:11.3f}" for cell in cells))
    ratio = median["laststep"] / median["torchrun"]
    print(f"\n{'laststep':36}{'ratio':>8}{'target':>8}")
    print(f"{'restart / torchrun':36}{ratio:8.3f}{0.1:8.1f}  {'met' if ratio <= 0.1 else 'MISSED'}")
    print(f"{'restart / bare fork':36}{median['laststep'] / median['bare fork']:8.3f}")


if __name__ == "__main__":
    main()
