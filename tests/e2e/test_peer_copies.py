"""Tests jobs whose bucket is too slow for a notice, so that their pods hold the newest save."""

import shutil

import pytest

from tests.e2e.harness.jobs import PlainJob
from tests.e2e.harness.sandbox import CHECKOUT
from tests.e2e.harness.slow_bucket import slow_bucket


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    with slow_bucket(tmp_path, monkeypatch) as bucket:
        yield bucket


def steps_shown(job):
    """Returns the steps of the status's durable and protected checkpoints."""
    status = job.status
    return status["lastCheckpoint"]["step"], status["protectedCheckpoint"]["step"]


def test_an_fsdp2_job_is_drained_loses_no_step_and_ends_bit_for_bit(cluster, bucket):
    cluster.patience = 300
    command = ["python", "/shared/job/with_torch.py", "/shared/job", "fsdp"]
    trainer = {"env": bucket.env, "command": command}
    options = {"checkpoint": {"path": bucket.place.url}, "handoverTimeout": "5m", "maxFailures": 0}
    job = PlainJob(cluster, trainer=trainer, **options)
    shutil.copy(CHECKOUT / "tests/kubelet/trainers/with_torch.py", job.folder)
    durable = job.start().save_now()
    node, survivor = job.node(0), job.pod_name(1)
    bucket.open.clear()

    with cluster.draining(node):
        job.await_training(2)

    resumed = job.resumed_at(2)
    assert resumed == job.steps(attempt=1)[-1] > durable
    assert job.await_event("Resumed").endswith(f"from step {resumed}, which the pods hold")
    assert job.pod_name(1) == survivor
    assert steps_shown(job) == (durable, resumed)
    assert bucket.downloads == []

    bucket.open.set()

    job.until(lambda: steps_shown(job) == (resumed, resumed))
    job.order("finish")
    last = job.await_phase("Succeeded")["step"]
    job.assert_no_step_lost()
    assert job.counts == (2, 1, 0)
    for rank in job.ranks:
        [end] = job.journal("finished", rank)
        assert (end["step"], end["state"]) == (last, end["undisturbed"])
    assert bucket.place.steps()[-2:] == [resumed, last]
    assert len(bucket.place.folders()) == len(bucket.place.steps())


def test_a_node_lost_with_the_holder_of_its_copy_costs_the_steps_since_the_commit(cluster, bucket):
    options = {"checkpoint": {"path": bucket.place.url}, "maxFailures": 0}
    job = PlainJob(cluster, trainer={"env": bucket.env}, **options).start()
    durable = job.save_now()
    bucket.open.clear()
    nodes = [job.node(worker) for worker in range(job.size)]
    cluster.annotate(nodes[0], "hint")
    job.until(lambda: steps_shown(job)[1] > durable)
    cluster.annotate(nodes[0], None)
    assert job.condition("Protected")["status"] == "True"
    job.await_steps(1)
    job.hold("step")
    for rank in job.ranks:
        job.await_held("step", attempt=1, rank=rank)
    job.until(lambda: job.status["step"] == job.steps()[-1])
    reached = job.status["step"]

    for node in nodes:
        cluster.node(node).power_off()
    job.release("step")

    job.await_training(2)
    assert job.resumed_at(2) == durable
    job.until(lambda: job.await_end(1)["stepsLost"] == reached - durable)
    assert steps_shown(job) == (durable, durable)
    bucket.open.set()
    last = job.finish()["step"]
    assert bucket.place.steps() == [durable, last]
