"""Fills a cluster with jobs of one worker each, whose records are written as a sidecar would."""

import asyncio
import contextlib
import multiprocessing
import time
from datetime import UTC, datetime, timedelta

import yaml

from benchmarks.scale.cluster import CRDS, PATIENCE_SECONDS, for_each, job_spec, persist
from laststep_common.protocol.messages import LauncherStatus, Save
from laststep_operator.api.names import JOB_LABEL
from laststep_operator.api.status import AttemptEnd, CheckpointStatus, TrainingJobStatus
from laststep_operator.plan.status.conditions import with_phase_conditions
from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.interface import Snapshot
from laststep_store.schema import keys
from laststep_store.schema.record_cache import RecordCache
from laststep_store.schema.records import (
    Attempt,
    CheckpointState,
    Commit,
    Outcome,
    Report,
    Rounds,
    SaveMetrics,
)

SPEC = job_spec(1, "/checkpoints")
HISTORY = timedelta(days=30)


def node_of(key):
    return f"node-{key.name}"


async def add_finished_jobs(cluster, jobs):
    """Creates finished jobs under a CRD without a schema, where each takes one cheap write.

    Call it before the real CRD is installed.
    """
    crd = yaml.safe_load(next(CRDS.glob("*.yaml")).read_text())
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    crd["spec"]["versions"] = [version]
    cluster.plane.kubectl("apply", "--server-side", "--filename=-", input=crd)
    cluster.plane.await_crds()
    now = datetime.now(UTC).replace(microsecond=0)

    async def add(numbered):
        number, key = numbered
        status = _final_status(now - HISTORY * number / len(jobs))
        await cluster.add_job(key, SPEC, status=status.model_dump(mode="json", exclude_none=True))

    await for_each(enumerate(jobs), add)


def _final_status(end):
    ending = {"cause": "Preempted", "message": "taint for worker 0 on node-0", "time": end}
    checkpoint = {"uuid": 36 * "0", "reason": "final", "timestamp": end, "directory": 80 * "d"}
    status = TrainingJobStatus(
        phase="Succeeded",
        observed_generation=1,
        attempts=3,
        completion_time=end,
        last_checkpoint=CheckpointStatus(step=1000, **checkpoint),
        history=[AttemptEnd(attempt=number, **ending) for number in (1, 2, 3)],
    )
    return with_phase_conditions(status, end.timestamp())


async def add_finished_records(cluster, key):
    """Writes the records that a finished job leaves in the store."""
    token, outcome = 32 * "0", Outcome(Save(0, 1000, "final"), 0.0)
    transaction = RecordCache(key).transaction().put(keys.SAVE_METRICS, SaveMetrics())
    transaction.put(keys.ATTEMPT, Attempt("uid", 3, token, "ended", exit_code=0))
    transaction.put(keys.ROUNDS, Rounds(token, gate="open"))
    transaction.put(
        keys.CHECKPOINT_STATE, CheckpointState(token, ready=True, outcomes=8 * (outcome,))
    )
    for number in range(3):
        commit = Commit(36 * "0", f"step-{number}", number, number, "final", 0.0, 1, token, True)
        transaction.put(keys.COMMITS + commit.name, commit)
    await persist(lambda: transaction.commit(cluster.store))


async def start_jobs(cluster, jobs):
    """Starts jobs through the operator, each on a node of its own, and returns their attempts."""
    store, attempts = cluster.store, {}

    async def start_worker(pod):
        metadata = pod["metadata"]
        key = keys.JobKey(metadata["namespace"], metadata["labels"][JOB_LABEL])
        await cluster.run_pod(pod, node_of(key))
        arrival = RecordCache(key).transaction().put(keys.ALIVE + metadata["uid"], b"1")
        arrival.put(keys.REPORTS + metadata["uid"], Report(LauncherStatus(1), attached=True))
        await persist(lambda: arrival.commit(store))

    async def open_gate(key):
        records = RecordCache(key)
        while records.attempt is None:
            await asyncio.sleep(0.1)
            records.apply(Snapshot(await persist(lambda: store.read(key.prefix))))
        attempt = attempts[key] = records.attempt
        opening = _reporting(key, attempt, 1).put(keys.ROUNDS, Rounds(attempt.token, gate="open"))
        opening.put(keys.CHECKPOINT_STATE, CheckpointState(attempt.token, ready=True))
        await persist(lambda: opening.commit(store))

    async def start(key):
        await cluster.add_node(node_of(key))
        await cluster.add_job(key, SPEC)
        await asyncio.wait_for(open_gate(key), PATIENCE_SECONDS)

    async with cluster.placing_pods(start_worker):
        await for_each(jobs, start, at_once=8)
    return attempts


def _reporting(key, attempt, step):
    report = Report(
        LauncherStatus(2, attempt.token, running=True),
        attached=True,
        token=attempt.token,
        joined=1,
        step=step,
        step_seconds=1.0,
        activities=("step",),
        beat=step,
        metrics={"loss": 1 / step, "accuracy": 1 - 1 / step},
    )
    return RecordCache(key).transaction().put(keys.REPORTS + attempt.members[0], report)


@contextlib.contextmanager
def reporting(connection, attempts, batch):
    """Makes every job report once a second, from another process. Yields the count of reports."""
    context = multiprocessing.get_context("spawn")
    count, jobs = context.RawValue("q"), list(attempts.items())
    batches = [jobs[first : first + batch] for first in range(0, len(jobs), batch)]
    process = context.Process(target=_report, args=(connection, batches, count), daemon=True)
    process.start()
    try:
        yield count
    finally:
        process.kill()
        process.join()


def _report(connection, batches, count):
    async def write(store, batch):
        step = int(time.monotonic())
        await store.transact({}, [put for job in batch for put in _reporting(*job, step).writes])

    async def keep_reporting(store, batch, offset):
        while True:
            await asyncio.sleep((offset - time.time()) % 1)
            await persist(lambda: write(store, batch))
            count.value += len(batch)

    async def run():
        async with EtcdStore(connection) as store, asyncio.TaskGroup() as tasks:
            for number, batch in enumerate(batches):
                tasks.create_task(keep_reporting(store, batch, number / len(batches)))

    asyncio.run(run())
