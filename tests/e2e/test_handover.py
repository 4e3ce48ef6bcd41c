"""Tests that training goes on while a replacement pod starts, or without a replacement."""

from tests.e2e.harness.jobs import SPOT_TAINT, PlainJob, write_whole

FULL = "example.com/full"


class SlowStartingJob(PlainJob):
    """A job whose new pods wait in an init container while the file `slow` exists."""

    def __init__(self, cluster):
        waiting = {
            "name": "pull",
            "image": cluster.image,
            "command": ["sh", "-c", "while [ -e /shared/job/slow ]; do sleep 0.1; done"],
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        }
        pod = {"initContainers": [waiting]}
        super().__init__(cluster, pod=pod, handoverTimeout="5m", maxFailures=0)
        self.slow = self.folder / "slow"

    def await_handover(self, attempt):
        """Waits until the ranks train on past a notice's first save, and returns its step."""
        begun = self.resumed_at(attempt)
        self.until(lambda: self.status["lastCheckpoint"]["step"] > begun)
        self.await_steps(attempt, count=5)
        self.until(lambda: self.status["message"] == "training while a replacement starts")
        status = self.status
        assert status["lastCheckpoint"]["reason"] == "preemption"
        return status["lastCheckpoint"]["step"]


def test_a_drained_pod_trains_on_and_a_withdrawn_notice_costs_one_save(cluster):
    job = SlowStartingJob(cluster).start()
    write_whole(job.slow, "")
    leaving, survivor = job.pod_name(0), job.pod_name(1)

    cluster.evict(leaving)
    first_save = job.await_handover(1)
    assert "deletionTimestamp" in cluster.get("pod", leaving)["metadata"]
    replacement = job.pod_name(0)
    job.slow.unlink()
    job.await_training(2)
    assert job.resumed_at(2) >= first_save + 5
    assert (job.pod_name(0), job.pod_name(1)) == (replacement, survivor)

    write_whole(job.slow, "")
    node = job.node(1)
    cluster.annotate(node, "1h")
    job.await_handover(2)
    cluster.annotate(node, None)
    job.until(lambda: job.status["message"] == "training")
    job.slow.unlink()
    job.until(lambda: {pod["metadata"]["name"] for pod in job.pods()} == {replacement, survivor})

    job.finish()
    job.assert_no_step_lost()
    assert [reason for _, reason in job.saves()] == ["preemption"] * 3 + ["final"]
    assert job.counts == (2, 1, 0)


def test_a_quota_for_two_pods_ends_the_handover(cluster):
    job = PlainJob(cluster, handoverTimeout="1h", maxFailures=0).start()
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "two"}}
    cluster.apply(quota | {"spec": {"hard": {"pods": "2"}}})
    job.until(lambda: cluster.get("resourcequota", "two")["status"]["used"]["pods"] == "2")

    cluster.annotate(job.node(1), "1h")

    job.await_training(2)
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (2, 1, 0)


def test_a_volume_for_one_pod_ends_the_handover(cluster):
    job = PlainJob(cluster, workers=1, handoverTimeout="1h", maxFailures=0)
    job.template["volumes"] = [cluster.claim("shared", access="ReadWriteOncePod")]
    job.start()

    cluster.annotate(job.node(0), "1h")

    job.await_training(2)
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (2, 1, 0)


def test_a_node_that_dies_in_a_handover_costs_no_step_from_before_the_notice(cluster):
    job = SlowStartingJob(cluster).start()
    write_whole(job.slow, "")
    node, before = job.node(1), job.steps()[-1]
    cluster.annotate(node, "1h")
    first_save = job.await_handover(1)

    cluster.node(node).power_off()
    job.await_end(1)
    job.slow.unlink()

    job.await_training(2)
    assert job.resumed_at(2) == first_save >= before
    job.finish()
    assert job.counts == (2, 1, 0)


def test_a_job_goes_on_without_its_first_worker_grows_back_and_is_scaled(cluster):
    options = {"workers": 3, "minWorkers": 2, "resizeDelay": "0s", "handoverTimeout": "1s"}
    job = PlainJob(cluster, maxFailures=0, **options).apply()
    job.until(lambda: job.status["workers"] == 3)
    first = job.status["attempts"]  # It may have begun before the third pod was there.
    job.await_training(first)
    survivors = [job.pod_name(1), job.pod_name(2)]
    for node in cluster.nodes:
        cluster.taint(node, FULL)

    cluster.taint(lost := job.node(0), SPOT_TAINT)
    job.await_training(first + 1)
    job.until(lambda: job.status["message"] == "training on 2 of 3 workers")
    assert job.process(1, RANK="0")

    cluster.untaint(lost, SPOT_TAINT)
    cluster.untaint(lost, FULL)
    job.await_training(first + 2)
    assert (job.size, [job.pod_name(1), job.pod_name(2)]) == (3, survivors)

    cluster.kubectl("scale", "trainingjob", job.name, "--replicas=2")
    job.await_training(first + 3)
    assert (job.size, job.pod_name(1)) == (2, survivors[0])
    refused = cluster.kubectl("scale", "trainingjob", job.name, "--replicas=1", check=False)
    assert "minWorkers" in refused.stderr

    job.order("finish")
    job.await_phase("Succeeded")
    assert job.causes[-4:] == ["Preempted", "Resized", "Resized", "Completed"]
    assert job.steps() == list(range(1, job.status["step"] + 1))
