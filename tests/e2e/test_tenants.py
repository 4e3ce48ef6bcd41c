"""Tests the store quota and the network policy that isolate namespaces, with a running job."""

import asyncio
import base64

from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.etcd.connection import Connection
from laststep_store.kv.interface import Put
from laststep_store.schema.keys import namespace_prefix
from tests.e2e.harness.jobs import PlainJob

OVER_SHARE = "laststep_store_over_share"


async def store_a_large_value(cluster):
    secret = cluster.get("secret", "laststep-store")["data"]
    environ = {name: base64.b64decode(value).decode() for name, value in secret.items()}
    async with EtcdStore(Connection.from_environ(environ)) as store:
        key = namespace_prefix(cluster.namespace) + "large"
        assert await store.transact({}, [Put(key, bytes(1 << 20))])


def test_a_job_trains_on_while_its_namespace_is_past_its_share_of_the_store(cluster):
    cluster.operator.stop()
    cluster.operator.start(LASTSTEP_STORE_QUOTA_BYTES=str(8 << 20))
    job = PlainJob(cluster, maxFailures=0).start()

    asyncio.run(store_a_large_value(cluster))
    job.await_event("OverShare")
    condition = job.condition("StoreReachable")
    assert (condition["status"], condition["reason"]) == ("False", "OverShare")
    assert f"the namespace {cluster.namespace} holds more" in condition["message"]
    assert cluster.operator.metric(OVER_SHARE, tenant=cluster.namespace) == 1
    job.await_steps(1, count=10)

    job.until(lambda: job.condition("StoreReachable")["status"] == "True")
    assert cluster.operator.metric(OVER_SHARE) == 0
    job.save_now()
    job.finish()
    assert job.counts == (1, 0, 0)


def test_a_jobs_network_policy_comes_before_its_pods_and_goes_after_them(cluster):
    def policies():
        return cluster.kubectl(
            "get", "networkpolicies", "--output=jsonpath={..name}"
        ).stdout.split()

    job = PlainJob(cluster, workers=1)
    job.apply()
    job.until(job.pods)
    assert "laststep-job-job" in policies()
    job.await_training(1)
    job.until(lambda: job.pod_name(0) in policies(), "the pod to own the policy too")

    job.hold("save")
    cluster.delete("trainingjob", job.name)
    job.await_held("save", attempt=1)
    job.until(lambda: job.name not in policies(), "the garbage collector to drop the job as owner")
    assert "laststep-job-job" in policies()
    job.release("save")
    job.until(lambda: not policies())
