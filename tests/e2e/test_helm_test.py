"""Tests the program that `helm test` runs, with its service account's rights.

Process nodes mount no token, so the program runs outside a pod.
"""

import os
import subprocess
import sys

import yaml

from tests.chart.helm import CHART, helm


def test_helm_test_runs_a_job_and_deletes_it(cluster):
    flags = ["--namespace", cluster.namespace, "--show-only", "templates/tests/trial.yaml"]
    objects = yaml.safe_load_all(helm("template", "laststep", CHART, *flags).stdout)
    by_kind = {each["kind"]: each for each in objects if each}
    pod = by_kind.pop("Pod")
    cluster.apply(*by_kind.values())
    cluster.kubectl(
        "label", "ns", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted"
    )
    cluster.kubectl("create", "--dry-run=server", "--filename=-", input=pod)
    access = cluster.control_plane.kubeconfig_for(cluster.namespace, "laststep-trial")

    trial = subprocess.run(
        [sys.executable, *pod["spec"]["containers"][0]["command"][1:]],
        env=os.environ | {"KUBECONFIG": str(access)},
        capture_output=True,
        text=True,
        timeout=cluster.patience,
    )

    assert trial.returncode == 0, trial.stdout + trial.stderr
    assert trial.stdout.splitlines()[-1].startswith("Succeeded: ")
    assert cluster.list("trainingjobs") == []
