"""Tests jobs whose bucket is too slow for a notice, so that their pods hold the newest save."""

import shutil
import threading

import pytest

from tests.e2e.harness.jobs import PlainJob
from tests.e2e.harness.sandbox import CHECKOUT
from tests.storage.runs import BucketPlace
from tests.support import s3


class SlowBucket(s3.Proxy):
    """A proxy at which the uploads of saves wait while `open` is not set."""

    def __init__(self, minio):
        super().__init__(minio)
        self.place, self.open = BucketPlace(minio), threading.Event()
        self.open.set()
        self.rule = self._hold
        # Without the longer timeout, a sidecar would take the bucket for broken.
        variables = s3.environ(self.url) | {"AWS_READ_TIMEOUT": "1h"}
        self.env = [{"name": name, "value": value} for name, value in variables.items()]

    def _hold(self, request):
        if request.method in ("PUT", "POST") and "/step-" in request.path:
            self.open.wait()

    @property
    def downloads(self):
        """Returns the paths of the ranks' files that have been read."""
        paths = (each.path for each in self.requests if each.method == "GET")
        return [path for path in paths if "/step-" in path and "/laststep." not in path]


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    for name in s3.inherited():
        monkeypatch.delenv(name)
    with s3.Minio(tmp_path) as minio, SlowBucket(minio) as bucket:
        for name, value in s3.environ(minio.url).items():
            monkeypatch.setenv(name, value)
        yield bucket
        bucket.open.set()


def steps_shown(job):
    """Returns the steps of the status's durable and protected checkpoints."""
    status = job.status
    return status["lastCheckpoint"]["step"], status["protectedCheckpoint"]["step"]


def test_an_fsdp2_job_is_drained_loses_no_step_and_ends_bit_for_bit(cluster, bucket):
    cluster.patience = 300
    trainer = {"env": bucket.env, "command": ["python", "/shared/job/fsdp.py", "/shared/job"]}
    options = {"checkpoint": {"path": bucket.place.url}, "handoverTimeout": "5m", "maxFailures": 0}
    job = PlainJob(cluster, trainer=trainer, **options)
    shutil.copy(CHECKOUT / "tests/kubelet/trainers/fsdp.py", job.folder)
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
