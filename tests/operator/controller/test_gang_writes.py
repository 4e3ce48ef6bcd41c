"""The writes for gangs, with the chart's rights. The CRDs are bare stand-ins for the real ones."""

import contextlib

import pytest

from laststep_operator.api.job import parse_spec
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.kube import gang_writes
from laststep_operator.kube.client import ApiError, core_path
from laststep_operator.kube.pod_builder import build_pod
from laststep_operator.kube.views import pod_view
from laststep_operator.plan.actions import CloseGroup, CreatePod, DeleteGroup, ForceDeletePod
from laststep_operator.plan.objects import Claim, Group, JobView
from laststep_store.schema.keys import JobKey
from tests.operator.controller.helpers import create_job, eventually, items

CREATION = CreatePod("gpt-1", 1, group="gpt-group")
KINDS = {
    "Kueue": ("kueue.x-k8s.io", "v1beta2", "Workload"),
    "Volcano": ("scheduling.volcano.sh", "v1beta1", "PodGroup"),
    "Coscheduling": ("scheduling.x-k8s.io", "v1alpha1", "PodGroup"),
}


def definition(group, version, kind):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


async def install(admin, api, job):
    """Returns the path of the job's group."""
    with pytest.raises(ApiError, match=f"{job.spec.gang.kind}, but the cluster has no CRD"):
        await gang_writes.prepare(api, job, CREATION)
    group, version, kind = KINDS[job.spec.gang.kind]
    crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    await admin.request("POST", crds, definition(group, version, kind))
    path = f"/apis/{group}/{version}/namespaces/{job.key.namespace}/{kind.lower()}s"

    async def served():
        with contextlib.suppress(ApiError):
            await admin.request("GET", path)
            await gang_writes.prepare(api, job, CREATION)
            return True

    await eventually(served)
    return f"{path}/{CREATION.group}"


async def gang_job(admin, namespace, **spec):
    key = JobKey(namespace, "gpt")
    body = await create_job(admin, key, workers=4, **spec)
    return JobView(key, body["metadata"]["uid"], 1, parse_spec(body), TrainingJobStatus())


@pytest.mark.parametrize(
    ("gang", "scheduler", "where", "key"),
    [
        ({"kind": "Volcano", "queue": "a"}, "volcano", "annotations", "k8s.io/group-name"),
        ({"kind": "Coscheduling"}, "scheduler-plugins-scheduler", "labels", "x-k8s.io/pod-group"),
    ],
)
async def test_a_podgroup_comes_and_goes(admin, api, namespace, gang, scheduler, where, key):
    job = await gang_job(admin, namespace, gang=gang, minWorkers=1, allowedWorkers=[2, 4])
    path = await install(admin, api, job)
    await gang_writes.prepare(api, job, CREATION)
    stored = await admin.find(path)
    assert (stored["spec"]["minMember"], stored["spec"].get("queue")) == (2, gang.get("queue"))
    assert stored["metadata"]["ownerReferences"][0]["uid"] == job.uid

    manifest = build_pod(job, CREATION, "laststep:test", "Never")
    pod = await api.request("POST", core_path(namespace, "pods"), manifest)
    assert pod["spec"]["schedulerName"] == scheduler
    assert pod["metadata"][where][f"scheduling.{key}"] == CREATION.group

    await gang_writes.carry_out(api, namespace, [DeleteGroup(pod_view(pod).group)] * 2)
    assert await admin.find(path) is None


async def test_kueue_is_told_of_a_group_and_of_its_end(admin, api, namespace):
    job = await gang_job(admin, namespace, gang={"kind": "Kueue", "queue": "team-a"})
    path = await install(admin, api, job)
    manifest = build_pod(job, CREATION, "laststep:test", "Never")
    metadata = manifest["metadata"]
    given = metadata["labels"] | metadata["annotations"]
    assert {k.removeprefix("kueue.x-k8s.io/"): v for k, v in given.items() if "kueue" in k} == {
        "queue-name": "team-a",
        "pod-group-name": CREATION.group,
        "pod-group-pod-index": "1",
        "pod-group-total-count": "4",
        "role-hash": "workers",
    }

    # What Kueue's webhook, its controller and the scheduler would do.
    metadata["labels"]["kueue.x-k8s.io/managed"] = "true"
    metadata["finalizers"] = ["kueue.x-k8s.io/managed", "example.com/other"]
    manifest["spec"]["nodeName"] = "dead"
    pod = pod_view(await admin.request("POST", core_path(namespace, "pods"), manifest))
    assert (pod.group, pod.claim) == (Group("Kueue", CREATION.group), Claim(held=True))
    workload = {
        "apiVersion": "kueue.x-k8s.io/v1beta2",
        "kind": "Workload",
        "metadata": {"name": CREATION.group},
        "spec": {"podSets": [{"name": "workers", "template": {"spec": manifest["spec"]}}]},
    }
    await admin.request("POST", path.rpartition("/")[0], workload)

    ending = [
        CloseGroup(pod.name, pod.uid),
        ForceDeletePod(pod.name, pod.uid),
        DeleteGroup(pod.group),
    ]
    await gang_writes.carry_out(api, namespace, ending * 2)
    [left] = await items(admin, namespace, "pods")
    assert pod_view(left).claim == Claim(held=False, final=True)
    assert left["metadata"]["finalizers"] == ["example.com/other"]
    assert left["metadata"]["deletionGracePeriodSeconds"] == 0
    assert await admin.find(path) is None
