"""Checks the CRD and the chart on the API server of the oldest Kubernetes that the chart names."""

import json
import os

import pytest
import yaml

from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.kube.pod_builder import build_pod
from laststep_operator.plan.objects import JobView
from laststep_store.schema.keys import JobKey
from tests.chart.helm import AGENT, CHART, MODES, ROOT, helm
from tests.operator.api.jobs import manifest
from tests.operator.api.test_admission import BAD
from tests.operator.plan.test_cost import trained
from tests.support import children
from tests.support.control_plane import ControlPlane

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """The oldest API server, with the chart installed and its optional objects switched on."""
    directory = tmp_path_factory.mktemp("oldest")
    (directory / "kube-apiserver").symlink_to(children.find("kube-apiserver-oldest"))
    values = AGENT | MODES["locked-down"] | {"monitoring": {"dashboards": {"enabled": True}}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(directory), prepend=os.pathsep)
        with ControlPlane(directory, api_only=True) as plane:
            place = "--namespace", "system", "--create-namespace", "--kubeconfig", plane.kubeconfig
            helm("install", "laststep", CHART, *place, values=values)
            plane.await_crds()
            yield plane


def try_to_create(plane, jobs):
    """Returns the names of the jobs that the API server accepts, and its complaints."""
    text = yaml.safe_dump_all(jobs)
    arguments = "create", "--dry-run=server", "-o", "name", "-f", "-"
    result = plane.kubectl(*arguments, input=text, check=False)
    return [name.partition("/")[2] for name in result.stdout.split()], result.stderr


def test_the_chart_installs_on_the_version_that_it_names(plane):
    server = json.loads(plane.kubectl("get", "--raw", "/version").stdout)
    major, minor, _ = server["gitVersion"].removeprefix("v").split(".", 2)
    named = yaml.safe_load((CHART / "Chart.yaml").read_text())["kubeVersion"]
    assert named == f">={major}.{minor}.0-0"
    found = plane.kubectl("get", "deploy,sts,ds", "-n", "system", "-o", "name").stdout
    assert len(found.split()) == 3


def test_the_examples_are_accepted(plane):
    jobs = [yaml.safe_load(path.read_text()) for path in ROOT.glob("examples/*/job.yaml")]
    assert jobs
    assert try_to_create(plane, jobs) == ([job["metadata"]["name"] for job in jobs], "")


def test_bad_manifests_are_refused(plane):
    jobs = [manifest({"metadata.name": f"bad-{n}"} | case[0]) for n, case in enumerate(BAD)]
    accepted, complaints = try_to_create(plane, [*jobs, manifest()])
    assert accepted == ["gpt"], complaints


def test_a_status_is_stored_whole_and_a_worker_keeps_its_native_sidecar(plane):
    world = trained()
    created = plane.kubectl("create", "-o", "json", "-f", "-", input=manifest()).stdout
    patch = json.dumps({"status": world.status.model_dump(mode="json", exclude_none=True)})
    arguments = "tj", "gpt", "--subresource=status", "--type=merge", "-o", "json", "-p", patch
    stored = json.loads(plane.kubectl("patch", *arguments).stdout)["status"]
    assert TrainingJobStatus.model_validate(stored) == world.status

    uid = json.loads(created)["metadata"]["uid"]
    job = JobView(JobKey("default", "gpt"), uid, 1, world.spec, world.status)
    pod = build_pod(job, world.created[0], "laststep", "IfNotPresent")
    plane.kubectl("create", "serviceaccount", "default")
    made = json.loads(plane.kubectl("create", "-o", "json", "-f", "-", input=pod).stdout)
    assert made["spec"]["initContainers"][1]["restartPolicy"] == "Always"
