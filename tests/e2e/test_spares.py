"""Tests that a spare takes the place of a lost or noticed worker, and is then replaced."""

import pytest

from tests.e2e.harness.jobs import SPOT_TAINT, PlainJob

pytestmark = pytest.mark.slow


def await_spare(job):
    """Waits until the job's one spare is ready, and returns its pod."""

    def ready():
        pods = [pod for pod in job.pods() if "deletionTimestamp" not in pod["metadata"]]
        spares = [p for p in pods if p["metadata"]["labels"]["laststep.dev/worker"] == "spare"]
        return len(spares) == 1 and job.status["spares"]["ready"] == 1 and spares[0]

    return job.until(ready, "a ready spare")


def await_gone(job, pod):
    uid = pod["metadata"]["uid"]
    job.until(lambda: all(each["metadata"]["uid"] != uid for each in job.pods()), "a spare to go")


def await_promotion(job, spare, worker, attempt):
    name = spare["metadata"]["name"]
    job.await_training(attempt)
    job.until(lambda: job.pod_name(worker) == name, f"{name} to be labeled as worker {worker}")
    message = job.await_event("SparePromoted", attempt - 1)
    assert message == f"The spare {name} is now worker {worker} on {spare['spec']['nodeName']}"


def test_a_noticed_and_a_lost_worker_are_each_replaced_by_the_spare(cluster):
    job = PlainJob(cluster, spares=1, handoverTimeout="5m", maxFailures=0).start()
    first, survivor, noticed = await_spare(job), job.pod_name(1), job.node(0)
    assert first["spec"]["nodeName"] not in (noticed, job.node(1))

    cluster.taint(noticed, SPOT_TAINT)
    await_promotion(job, first, worker=0, attempt=2)
    assert job.pod_name(1) == survivor
    job.assert_no_step_lost()

    # With three nodes, the next spare has to share one. Its successor finds a free one again.
    sharing = await_spare(job)
    job.until(lambda: len(job.pods()) == 3, "the noticed pod to go")
    cluster.untaint(noticed, SPOT_TAINT)
    job.await_pass()
    cluster.evict(sharing["metadata"]["name"])
    await_gone(job, sharing)
    second, saved, lost = await_spare(job), job.save_now(), job.node(1)
    assert (second["spec"]["nodeName"], job.counts) == (noticed, (2, 1, 0))

    cluster.node(lost).power_off()
    await_promotion(job, second, worker=1, attempt=3)
    assert (job.pod_name(0), job.resumed_at(3)) == (first["metadata"]["name"], saved)

    third = await_spare(job)
    status = job.finish()
    await_gone(job, third)
    assert (job.counts, job.causes) == ((3, 2, 0), ["Preempted", "WorkerLost", "Completed"])
    assert status["totals"]["promotions"] == 2
    assert status["goodput"]["spareSeconds"] > 0
