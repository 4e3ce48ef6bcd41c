"""Compares `laststep list` with `kubectl get`, for many jobs in a real API server.

    python -m benchmarks.listing [--jobs 10000]

Every job has the status of one that has trained for hours and been preempted twice. The copies go
straight into the server's etcd, which takes seconds where the API takes many minutes.
"""

import argparse
import base64
import json
import os
import statistics
import subprocess
import tempfile
import time
import uuid

import requests

from tests.chart.helm import ROOT
from tests.e2e.harness.api import Api
from tests.operator.api.jobs import manifest
from tests.operator.plan.world import World
from tests.support.control_plane import ControlPlane
from tests.support.wait import until

COMMANDS = [
    "kubectl get trainingjobs",
    "laststep list",
    "kubectl get trainingjobs --sort-by .status.metrics.loss"
    " -o custom-columns=NAME:.metadata.name,LOSS:.status.metrics.loss",
    "laststep list --sort-by metric:loss -c name,metric:loss",
]
PUTS_PER_TRANSACTION = 50


def realistic_status():
    """Returns the status of a job that has trained for hours and been preempted twice."""
    world = World(handoverTimeout="0s").start(1)
    for step in range(100, 6400, 100):
        for worker in 0, 1:
            world.report(worker, step=step, metrics={"loss": 1 / step, "lr": 3e-4})
        if step % 500 == 0:
            world.save(step)
        world.settle(200)
        if step % 3100 == 0:
            world.interrupt(step + 1)
            world.start(step + 1)
    return world.status.model_dump(mode="json", exclude_none=True)


def fill(plane, count):
    """Puts `count` jobs into the API server, and returns the size of each in bytes."""
    plane.kubectl("apply", "--filename", ROOT / "crds")
    plane.await_crds()
    plane.kubectl("apply", "--filename=-", input=manifest())
    api = Api(plane.kubeconfig)
    job = api.patch("trainingjob", "gpt/status", {"status": realistic_status()}, "default")
    del job["metadata"]["resourceVersion"]

    def put(number):
        job["metadata"] |= {"name": f"gpt-{number}", "uid": str(uuid.uuid4())}
        job["status"]["metrics"]["loss"] = number * 7919 % count / count
        key = f"/registry/laststep.dev/trainingjobs/default/gpt-{number}"
        key, value = (base64.b64encode(text.encode()).decode() for text in (key, json.dumps(job)))
        return {"request_put": {"key": key, "value": value}}

    with requests.Session() as http:
        http.trust_env = False
        for first in range(1, count, PUTS_PER_TRANSACTION):
            puts = [put(n) for n in range(first, min(first + PUTS_PER_TRANSACTION, count))]
            http.post(f"{plane.etcd_url}/v3/kv/txn", json={"success": puts}).raise_for_status()
    last = f"metadata.name=gpt-{count - 1}"
    until(lambda: api.list("trainingjobs", "default", fieldSelector=last, resourceVersion=0), 300)
    return len(json.dumps(job))


def measure(command, environment, count):
    """Runs a command, and returns its wall seconds, its CPU seconds and its peak memory in MiB."""
    began = time.monotonic()
    with subprocess.Popen(command.split(), env=environment, stdout=subprocess.PIPE) as process:
        lines = process.stdout.read().count(b"\n")
        _, code, usage = os.wait4(process.pid, 0)
    assert (code, lines) == (0, count + 1), f"{command} printed {lines} lines"
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ControlPlane(scratch, api_only=True) as plane:
        print(f"{options.jobs} jobs of {fill(plane, options.jobs)} bytes", flush=True)
        environment = os.environ | {"KUBECONFIG": str(plane.kubeconfig), "KUBECACHEDIR": scratch}
        rounds = [
            [measure(command, environment, options.jobs) for command in COMMANDS]
            for _ in range(options.rounds)
        ]
    for command, runs in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        seconds, cpu, memory = map(statistics.median, zip(*runs, strict=True))
        print(f"{seconds:6.1f} s {cpu:6.1f} s of CPU {memory:6.0f} MiB  {command}")


if __name__ == "__main__":
    main()
