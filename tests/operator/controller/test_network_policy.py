"""The policies that a real API server accepts. No network plugin enforces them here."""

import pytest
import yaml

from laststep_operator.api.names import JOB_LABEL
from laststep_operator.controller import policy_sync
from laststep_operator.controller.cache.informer_cache import InformerCache
from laststep_operator.kube import network_policy
from laststep_operator.kube.client import core_path
from laststep_operator.kube.network_policy import Isolation, policy_path
from laststep_operator.kube.notice_sources import Rules
from laststep_operator.kube.pod_builder import build_pod
from laststep_operator.plan.actions import CreatePod
from laststep_operator.plan.objects import JobView
from laststep_store.schema.keys import JobKey
from tests.docs.manual import block
from tests.operator.controller.helpers import create_job, eventually, running

PROMETHEUS = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]
TRAINER = {"name": "trainer", "image": "trainer", "command": ["python", "train.py"]}


@pytest.fixture
def informer_cache():
    return InformerCache(Rules.from_json("{}"), lambda *_: None)


async def submit(admin, informer_cache, key, **spec):
    informer_cache.jobs.put(await create_job(admin, key, **spec))
    known = informer_cache.job(key)
    return JobView(key, known.uid, known.generation, known.spec, known.status)


async def test_a_jobs_pods_admit_each_other_and_prometheus_only_to_metrics(
    api, admin, namespace, informer_cache
):
    named = {"tensorboard": 6006, "http-metrics": 9400}
    ports = [{"name": name, "containerPort": port} for name, port in named.items()]
    template = {
        "metadata": {"annotations": {"prometheus.io/port": "8000"}},
        "spec": {"containers": [TRAINER | {"ports": ports}]},
    }
    job = await submit(admin, informer_cache, JobKey(namespace, "1." + "a" * 61), template=template)
    await network_policy.apply(api, Isolation(True, PROMETHEUS), job.key, job.uid, job.spec, [])

    own = {"matchLabels": {JOB_LABEL: job.key.name}}
    metrics = [{"port": port, "protocol": "TCP"} for port in (8000, 9400)]
    assert (await admin.find(policy_path(job.key)))["spec"] == {
        "podSelector": own,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": own}]}, {"from": PROMETHEUS, "ports": metrics}],
    }
    labels = build_pod(job, CreatePod("a-0", 0), "laststep", "Never")["metadata"]["labels"]
    assert own["matchLabels"].items() <= labels.items()


async def test_a_job_on_the_hosts_network_or_with_isolation_off_has_no_policy(
    api, admin, namespace, informer_cache
):
    template = {"spec": {"containers": [TRAINER], "hostNetwork": True}}
    on_host = await submit(admin, informer_cache, JobKey(namespace, "host"), template=template)
    job = await submit(admin, informer_cache, JobKey(namespace, "gpt"))
    for settings, spec in (Isolation(), on_host.spec), (Isolation(enabled=False), job.spec):
        await network_policy.apply(api, Isolation(True, PROMETHEUS), job.key, job.uid, job.spec, [])
        assert len((await admin.find(policy_path(job.key)))["spec"]["ingress"]) == 1
        for _ in range(2):
            await network_policy.apply(api, settings, job.key, job.uid, spec, [])
        assert await admin.find(policy_path(job.key)) is None


async def test_a_running_job_gets_a_policy_that_its_first_pod_keeps_alive(
    api, admin, namespace, informer_cache, monkeypatch
):
    monkeypatch.setattr(policy_sync, "CHECK_SECONDS", 0.05)
    job = await submit(admin, informer_cache, JobKey(namespace, "gpt"), workers=2)

    async def is_owned_by(*names):
        policy = await admin.find(policy_path(job.key)) or {}
        return tuple(owner["name"] for owner in policy["metadata"]["ownerReferences"]) == names

    async with running(policy_sync.keep_current(api, Isolation(), informer_cache)):
        for worker in 1, 0:
            name = f"gpt-{worker}"
            pod = build_pod(job, CreatePod(name, worker), "laststep", "Never")
            informer_cache.pods.put(await admin.request("POST", core_path(namespace, "pods"), pod))
            await eventually(lambda name=name: is_owned_by("gpt", name))


async def test_the_manuals_policy_for_a_further_port_selects_a_job(admin, namespace):
    policy = yaml.safe_load(
        block("docs/how-to/cluster/restrict-access.md", "yaml", "kind: NetworkPolicy")
    )
    policies = policy_path(JobKey(namespace, "gpt")).rpartition("/")[0]
    made = await admin.request("POST", policies, policy, params={"fieldValidation": "Strict"})
    assert made["spec"]["podSelector"] == {"matchLabels": {JOB_LABEL: "gpt"}}
