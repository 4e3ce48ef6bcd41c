"""Gives a job an order, and waits to see what comes of it."""

import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime

from laststep_cli.cluster import orders
from laststep_cli.cluster.connection import Body, Connection, worker_of
from laststep_cli.cluster.orders import Order, Target, Withdrawn
from laststep_cli.terminal import Refusal, plain
from laststep_operator.api import values
from laststep_operator.api.status import TrainingJobStatus


def status_of(job: Body) -> TrainingJobStatus:
    return TrainingJobStatus.model_validate(job.get("status") or {})


def give(
    connection: Connection, name: str, make: Callable[[Target], Order], wait: bool, timeout: str
) -> None:
    if not values.is_duration(timeout):
        raise Refusal(f"--timeout must be {values.DURATION_ADVICE}, not '{timeout}'")
    job = connection.job(name)
    nonce = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    order = make(Target(name, job["spec"], status_of(job), nonce))
    job = connection.patch_job(job, order.patch)
    if not wait:
        print(f"{name}: asked")
        return
    try:
        print(f"{name}: {plain(_outcome(connection, job, order, timeout))}")
    except Withdrawn as error:
        connection.patch_job(job, error.patch)
        raise


def drill(connection: Connection, worker: int, notice: str | None) -> Callable[[Target], Order]:
    def make(target: Target) -> Order:
        name = target.name
        target.require("Running", to="preempt")
        pods = [p for p in connection.pods(connection.job(name)) if worker_of(p) == worker]
        if not pods:
            raise Refusal(f"{name} has no worker {worker}")
        if len(pods) > 1 or "deletionTimestamp" in pods[0]["metadata"]:
            raise Refusal(f"worker {worker} of {name} is already being replaced")
        return orders.preempt(target, pods[0]["metadata"]["name"], notice)

    return make


def _outcome(connection: Connection, job: Body, order: Order, timeout: str) -> str:
    metadata, said = job["metadata"], status_of(job).message
    told = ""
    changes = connection.changes(
        connection.path("trainingjobs"),
        time.monotonic() + values.seconds(timeout),
        fieldSelector=f"metadata.name={metadata['name']}",
    )
    for change in changes:
        if not change.present or change.present[0]["metadata"]["uid"] != metadata["uid"]:
            raise Refusal(f"{metadata['name']} was deleted")
        status = status_of(change.present[0])
        if status.observed_generation < metadata["generation"]:
            continue
        if outcome := order.outcome(status):
            return outcome
        saving = status.condition("Saving")
        is_held_up = saving is not None and saving.status == "False"
        if status.message != told and (sys.stderr.isatty() or is_held_up):
            print(f"  {plain(told := status.message)}", file=sys.stderr)
        said = status.message
    raise Refusal(f"not done after {timeout}, but the order stands. The job says: {said}")
