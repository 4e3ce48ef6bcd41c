"""Tests jobs that save their checkpoints to an S3 bucket."""

import pytest

from tests.e2e.harness.jobs import SPOT_TAINT, PlainJob
from tests.storage.runs import BucketPlace
from tests.support import s3


@pytest.fixture
def minio(tmp_path, monkeypatch):
    for name in s3.inherited():
        monkeypatch.delenv(name)
    with s3.Minio(tmp_path) as server:
        for name, value in s3.environ(server.url).items():
            monkeypatch.setenv(name, value)
        yield server


def test_a_job_in_a_bucket_survives_a_preemption_and_is_rolled_back_once(cluster, minio):
    bucket = BucketPlace(minio)
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}}
    cluster.apply(secret | {"stringData": s3.environ(minio.url)})
    job = PlainJob(
        cluster,
        checkpoint={"path": f"s3://{bucket.name}/runs/$(JOB_NAME)", "everySteps": 10, "keep": 999},
        trainer={"envFrom": [{"secretRef": {"name": "s3"}}]},
    ).start()
    job.until(lambda: job.status["lastCheckpoint"]["step"] >= 20)
    abandoned = bucket.folder(20)

    job.patch(checkpoint={"rollback": {"step": 7}})

    job.until(lambda: job.condition("RolledBack")["reason"] == "NoSuchCheckpoint")
    assert job.counts == (1, 0, 0)

    job.patch(checkpoint={"rollback": {"step": 10}})

    job.await_training(2)
    assert job.resumed_at(2) == 10
    job.until(lambda: job.condition("RolledBack")["status"] == "True")
    assert bucket.read(f"{abandoned}/laststep.abandoned") == b""

    cluster.taint(job.node(1), SPOT_TAINT)

    job.await_training(3)
    assert job.saves()[-1][0] >= job.resumed_at(3) == job.steps(attempt=2)[-1] > 10
    status = job.finish()
    assert job.counts == (3, 1, 0)
    assert status["trainState"]["step"] == str(status["step"])
    listed = [each["directory"] for each in bucket.checkpoints()]
    assert listed[-1] == status["lastCheckpoint"]["directory"]
    assert f"{bucket.url}/{abandoned}" not in listed


@pytest.mark.slow
def test_a_job_trains_through_an_outage_of_its_bucket_and_then_saves_again(cluster, minio):
    bucket = BucketPlace(minio)
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}}
    cluster.apply(secret | {"stringData": s3.environ(minio.url)})
    job = PlainJob(
        cluster,
        checkpoint={"path": bucket.url, "everySteps": 10},
        trainer={"envFrom": [{"secretRef": {"name": "s3"}}]},
    ).start()
    job.until(lambda: job.status["lastCheckpoint"])

    with minio.stopped():
        job.until(lambda: job.condition("Saving")["status"] == "False")
        assert bucket.url in job.condition("Saving")["message"]
        job.await_steps(1, count=60)
        trained = job.steps()[-1]

    job.until(lambda: job.status["lastCheckpoint"]["step"] >= trained)
    job.until(lambda: job.condition("Saving")["status"] == "True")
    job.finish()
    assert job.counts == (1, 0, 0)
    job.assert_no_step_lost()
