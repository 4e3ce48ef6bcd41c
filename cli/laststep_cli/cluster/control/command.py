"""Patches a job for a command such as `laststep save`, and waits for the outcome in its status."""

import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime

from laststep_cli.cluster.connection import Body, Connection, worker_of
from laststep_cli.cluster.control import operations
from laststep_cli.cluster.control.operations import Operation, OperationRejected, Target
from laststep_cli.cluster.job_status import status_of
from laststep_cli.terminal import CommandError, plain
from laststep_operator.api import values


def apply(
    connection: Connection, name: str, make: Callable[[Target], Operation], wait: bool, timeout: str
) -> None:
    """Builds an operation for the named job with `make`, patches the job, and prints the outcome.

    Without `wait`, it returns once the patch is accepted. A rejected operation's patch is undone.
    """
    if not values.is_duration(timeout):
        raise CommandError(f"--timeout must be {values.DURATION_ADVICE}, not '{timeout}'")
    job = connection.job(name)
    nonce = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    operation = make(Target(name, job["spec"], status_of(job), nonce))
    job = connection.patch_job(job, operation.patch)
    if not wait:
        print(f"{name}: asked")
        return
    try:
        print(f"{name}: {plain(_wait_for_outcome(connection, job, operation, timeout))}")
    except OperationRejected as error:
        connection.patch_job(job, error.patch)
        raise


def preemption(
    connection: Connection, worker: int, notice: str | None
) -> Callable[[Target], Operation]:
    """Returns a function that builds the operation which preempts one worker's current pod."""

    def make(target: Target) -> Operation:
        name = target.name
        target.require("Running", to="preempt")
        pods = [p for p in connection.pods(connection.job(name)) if worker_of(p) == worker]
        if not pods:
            raise CommandError(f"{name} has no worker {worker}: `laststep describe` lists them")
        if len(pods) > 1 or "deletionTimestamp" in pods[0]["metadata"]:
            raise CommandError(
                f"worker {worker} of {name} is already being replaced: try again later"
            )
        return operations.preempt(target, pods[0]["metadata"]["name"], notice)

    return make


def _wait_for_outcome(connection: Connection, job: Body, operation: Operation, timeout: str) -> str:
    """Watches the patched job until the operation is done, and returns the message to print.

    Meanwhile the job's messages go to standard error, if that is a terminal or saves are failing.
    """
    metadata, last_message = job["metadata"], status_of(job).message
    last_printed = ""
    changes = connection.watch_jobs(
        time.monotonic() + values.seconds(timeout),
        field_selector=f"metadata.name={metadata['name']}",
    )
    for change in changes:
        if not change.present or change.present[0]["metadata"]["uid"] != metadata["uid"]:
            raise CommandError(f"{metadata['name']} was deleted")
        status = status_of(change.present[0])
        if status.observed_generation < metadata["generation"]:
            continue
        if outcome := operation.outcome(status):
            return outcome
        saving = status.condition("Saving")
        is_held_up = saving is not None and saving.status == "False"
        if status.message != last_printed and (sys.stderr.isatty() or is_held_up):
            print(f"  {plain(last_printed := status.message)}", file=sys.stderr)
        last_message = status.message
    raise CommandError(
        f"not done after {timeout}, but the request stands. The job says: {last_message}"
    )
