"""Tests the chart's own pods on real kubelets. `make test-kubelet` runs this file."""

import json
import os
import subprocess
import sys

import pytest

from tests.chart.helm import CHART
from tests.e2e.harness.jobs import PlainJob
from tests.e2e.harness.sandbox import CHECKOUT

NAMESPACE = "laststep-system"

pytestmark = [pytest.mark.kubelet, pytest.mark.timeout(1800)]


def run(cluster, *command):
    """Runs a command against the cluster, asserts that it succeeds, and returns its output."""
    environ = os.environ | {"KUBECONFIG": str(cluster.kubeconfig)}
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def laststep(cluster, *arguments):
    return run(cluster, sys.executable, "-m", "laststep_cli", *arguments, "-n", cluster.namespace)


def system_pods(cluster):
    pods = cluster.api.list("pods", NAMESPACE)
    return {pod["metadata"]["uid"] for pod in pods if pod["status"]["phase"] == "Running"}


def containers(job):
    """Returns the job's container IDs, which change on a pod's replacement or a restart."""
    kinds = "initContainerStatuses", "containerStatuses"
    return {each["containerID"] for p in job.pods() for k in kinds for each in p["status"][k]}


def test_helm_test_passes(cluster):
    flags = "--namespace", NAMESPACE, "--logs", "--timeout=10m"
    assert "Succeeded: " in run(cluster, "helm", "test", "laststep", *flags)


def test_a_root_trainer_in_a_baseline_namespace_trains_through_a_drain(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    cluster.patch("namespace", cluster.namespace, {"metadata": {"labels": labels}})
    job = PlainJob(cluster, handoverTimeout="5m", pod={"volumes": [cluster.claim("shared")]})
    node = job.start().node(1)

    cluster.drain(node)

    job.await_training(2)
    (first, _), *_, (last, reason) = job.saves()
    assert (first < last, reason, job.resumed_at(2)) == (True, "preemption", last)
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (2, 1, 0)
    assert {path.stat().st_uid for path in job.folder.glob("checkpoints/*/state-*")} == {0}


def test_the_plugin_shows_a_kubelets_logs_and_why_it_cannot_start_a_pod(cluster):
    volumes = [cluster.volume.entry, {"name": "key", "secret": {"secretName": "misspelt"}}]
    mounts = [{"name": "shared", "mountPath": "/shared"}, {"name": "key", "mountPath": "/key"}]
    trainer = {"volumeMounts": mounts, "command": ["python", "-c", "print('hello')"]}
    job = PlainJob(cluster, workers=1, pod={"volumes": volumes}, trainer=trainer).apply()
    job.until(lambda: 'secret "misspelt" not found' in laststep(cluster, "describe", job.name))

    cluster.kubectl("create", "secret", "generic", "misspelt")

    job.await_phase("Succeeded")
    assert "hello" in laststep(cluster, "logs", job.name)


def test_an_upgrade_replaces_all_of_the_charts_pods_and_restarts_no_job(cluster):
    job = PlainJob(cluster, maxFailures=0).start()
    before, old = containers(job), system_pods(cluster)
    marks = [
        f"--set=operator.podAnnotations.upgrade={cluster.namespace}",
        f"--set=store.bundled.podAnnotations.upgrade={cluster.namespace}",
    ]
    flags = "--namespace", NAMESPACE, "--reset-then-reuse-values", "--wait", "--timeout=15m"

    cluster.kubectl("apply", "--server-side", "--force-conflicts", "--filename", CHECKOUT / "crds")
    run(cluster, "helm", "upgrade", "laststep", CHART, *flags, *marks)

    job.until(lambda: not old & system_pods(cluster))
    job.save_now()
    assert containers(job) == before
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (1, 0, 0)


def test_the_bundled_store_forms_and_replaces_members_that_lose_their_data(cluster, tmp_path):
    values = run(cluster, "helm", "get", "values", "laststep", "-n", NAMESPACE, "-o", "yaml")
    (tmp_path / "values.yaml").write_text(values)
    external = {"endpoints": [], "existingSecret": ""}
    own = {"external": external, "bundled": {"persistence": {"enabled": False}}}
    (tmp_path / "own.yaml").write_text(
        json.dumps({"store": own, "namespaces": [cluster.namespace]})
    )
    place = "--namespace", cluster.namespace, "--wait", "--timeout=15m"
    files = "--values", tmp_path / "values.yaml", "--values", tmp_path / "own.yaml"

    try:
        for mark in "first", "second":
            change = f"--set=store.bundled.podAnnotations.mark={mark}"
            run(cluster, "helm", "upgrade", "--install", "second", CHART, *place, *files, change)
        members = "--selector=app.kubernetes.io/component=etcd"
        logs = cluster.kubectl("logs", members, "--container=join").stdout
        assert logs.count("this member has lost its data") == 3
    finally:
        run(cluster, "helm", "uninstall", "second", "--ignore-not-found", *place)


def test_a_power_cut_costs_the_steps_since_the_last_checkpoint(cluster):
    job = PlainJob(cluster, maxFailures=0).start()
    saved, node, survivor = job.save_now(), job.node(1), job.pod_name(0)
    power = CHECKOUT / "tests/kubelet/run", "power"

    run(cluster, *power, "off", node)
    try:
        job.await_training(2)
        assert job.node(1) != node
        end = job.await_end(1)
        assert (end["cause"], end["worker"], end["node"]) == ("WorkerLost", 1, node)
        assert (job.resumed_at(2), job.pod_name(0)) == (saved, survivor)
    finally:
        run(cluster, *power, "on", node)
    job.finish()
    assert job.counts == (2, 1, 0)
    run(cluster, "kubectl", "wait", "--for=condition=Ready", f"node/{node}", "--timeout=15m")
