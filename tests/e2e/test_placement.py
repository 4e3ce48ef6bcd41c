"""Tests a job that finds too few nodes, with the real scheduler."""

from tests.docs.manual import line, shell
from tests.e2e.harness.jobs import PlainJob, spread

CAPACITY = "example.com/capacity"
EXPENSIVE = "example.com/dear"


def test_a_partly_scheduled_job_releases_its_nodes_and_later_uses_its_fallback(cluster):
    first, second, on_demand = cluster.nodes[:3]
    for node, capacity in (first, "spot"), (on_demand, "on-demand"):
        cluster.patch("node", node, {"metadata": {"labels": {CAPACITY: capacity}}})
    cluster.taint(on_demand, EXPENSIVE)
    [[apart]] = spread("job")["podAntiAffinity"].values()
    one_each = {"requiredDuringSchedulingIgnoredDuringExecution": [apart["podAffinityTerm"]]}
    pod = {"nodeSelector": {CAPACITY: "spot"}, "affinity": {"podAntiAffinity": one_each}}
    job = PlainJob(cluster, pod=pod, placementTimeout="2s", handoverTimeout="1h", maxFailures=0)

    job.apply()
    assert "Let go of 1 pod" in job.await_event("Released")
    job.until(lambda: job.status["placement"]["releases"] > 0)

    cluster.patch("node", second, {"metadata": {"labels": {CAPACITY: "spot"}}})
    others = {"nodeSelector": {CAPACITY: "on-demand"}, "tolerations": [{"key": EXPENSIVE}]}
    job.patch(placementTimeout="1h")
    job.await_training(1)
    assert {job.node(0), job.node(1)} == {first, second}
    survivor = job.pod_name(0)

    job.patch(fallback={"after": "2s", **others})
    cluster.annotate(job.node(1), "1h")
    job.await_training(2)
    assert (job.pod_name(0), job.node(1)) == (survivor, on_demand)
    assert "laststep.dev/fallback" in job.pod(1)["metadata"]["labels"]
    job.await_event("FallingBack")
    moving_back = line("docs/how-to/jobs/queue-for-capacity.md", "delete pods").replace(
        "gpt", "job"
    )
    dry_run = f"{moving_back} --namespace {cluster.namespace} --dry-run=server --output name"
    assert shell(dry_run, KUBECONFIG=cluster.kubeconfig) == f"pod/{job.pod_name(1)}\n"

    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (2, 1, 0)
