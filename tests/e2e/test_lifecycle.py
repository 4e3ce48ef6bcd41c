"""Tests suspending, editing, time-limiting, deleting and recreating a job."""

import signal

import pytest

from tests.e2e.harness.background import watching
from tests.e2e.harness.jobs import PlainJob


def test_suspend_saves_and_frees_the_pods_and_resume_goes_on(cluster):
    job = PlainJob(cluster, suspend=True).apply()
    job.await_phase("Suspended")
    assert not job.pods()
    job.patch(suspend=False)
    job.await_training(1)

    job.patch(suspend=True)

    saved = job.await_phase("Suspended")["lastCheckpoint"]
    assert (saved["step"], saved["reason"]) == (job.steps()[-1], "suspend")
    job.await_no_pods()
    job.patch(suspend=False)
    job.await_training(2)
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (2, 0, 0)


def test_a_changed_template_saves_and_then_restarts_with_it(cluster):
    job = PlainJob(cluster).start()

    job.template["containers"][0]["args"] = ["--rate=0.1"]
    job.apply()

    job.await_training(2)
    for rank in job.ranks:
        assert [each["arguments"] for each in job.journal("started", rank)] == [[], ["--rate=0.1"]]
    job.finish()
    job.assert_no_step_lost()
    assert job.causes == ["SpecChanged", "Completed"]
    assert job.counts == (2, 0, 0)


def test_a_job_saves_and_fails_at_its_deadline_and_is_deleted_after_its_ttl(cluster):
    job = PlainJob(cluster).start()

    job.patch(activeDeadlineSeconds=1)

    status = job.await_phase("Failed")
    assert "activeDeadlineSeconds" in status["message"]
    assert job.causes == ["DeadlineExceeded"]
    assert status["lastCheckpoint"]["step"] == job.steps()[-1]

    with watching(job) as records:
        job.patch(ttlSecondsAfterFinished=2)
        job.until(lambda: not cluster.exists("trainingjob", job.name))
        job.await_no_pods()
        assert records.wait_for(lambda record_cache: not record_cache.raw, cluster.patience)
    assert [each["uuid"] for each in job.checkpoints()] == [status["lastCheckpoint"]["uuid"]]


def test_deletion_ends_while_etcd_is_down_and_keeps_the_checkpoints(cluster):
    job = PlainJob(cluster, pod={"terminationGracePeriodSeconds": 5}).start()
    saved = job.save_now()
    cluster.store.kill()

    cluster.kubectl("delete", "trainingjob", job.name, "--timeout=60s")

    job.await_no_pods()
    assert [each["step"] for each in job.checkpoints()] == [saved]


def test_a_job_that_is_made_again_waits_for_the_last_save_and_resumes_it(cluster):
    job = PlainJob(cluster).start()
    job.hold("save")
    cluster.kubectl("delete", "trainingjob", job.name)
    job.await_held("save", attempt=1)

    job.apply()

    job.until(lambda: "earlier job" in job.status["message"])
    job.release("save")
    assert "of an earlier run" in job.await_event("Resumed")
    job.await_training(1)
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (1, 0, 0)


def test_a_proxy_that_never_ends_does_not_keep_the_gpus(cluster):
    job = PlainJob(cluster, trainer={"resources": {"limits": {"nvidia.com/gpu": 1}}})
    # As process 1 and without a handler, it does not even end on SIGTERM.
    proxy = {"name": "proxy", "image": cluster.image, "command": ["sleep", "infinity"]}
    job.template["containers"].append(proxy)

    job.start().finish()

    job.until(lambda: all(pod["status"]["phase"] != "Running" for pod in job.pods()))
    assert job.status["phase"] == "Succeeded"


LOADER = """
import multiprocessing, os
from multiprocessing.shared_memory import SharedMemory

def fill(batch):
    for offset in range(0, batch.size, 4096):
        batch.buf[offset] = 1

print("found", os.listdir("/dev/shm"))
batches = [SharedMemory(create=True, size=20 << 20) for _ in range(4)]
workers = [multiprocessing.get_context("fork").Process(target=fill, args=[b]) for b in batches]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
print("workers ended with", {worker.exitcode for worker in workers})
for batch in batches:
    batch.unlink()
"""


@pytest.mark.kubelet
@pytest.mark.timeout(1800)
def test_loader_workers_share_more_than_64_mb(cluster):
    loading = {"command": ["python", "-c", LOADER]}
    default, own = (PlainJob(cluster, name, workers=1, trainer=loading) for name in ("a", "b"))
    mount = {"name": "own", "mountPath": "/dev/shm"}
    own.template["volumes"].append({"name": "own", "emptyDir": {"medium": "Memory"}})
    own.template["containers"][0]["volumeMounts"].append(mount)
    mark = {"name": "mark", "image": cluster.image, "command": ["touch", "/dev/shm/mine"]}
    own.template["initContainers"] = [mark | {"volumeMounts": [mount]}]
    plain = {"restartPolicy": "Never", "containers": [{"name": "main", "image": cluster.image}]}
    plain["containers"][0] |= loading

    cluster.api.create("pod", {"metadata": {"name": "plain"}, "spec": plain}, cluster.namespace)
    cluster.apply(default.manifest, own.manifest)

    for job, found in (default, []), (own, ["mine"]):
        job.await_phase("Succeeded")
        assert cluster.logs(job.pod_name(0), "trainer").splitlines() == [
            f"found {found}",
            "workers ended with {0}",
        ]
    # A plain pod, with the default /dev/shm, does get the bus error.
    default.until(lambda: str(-signal.SIGBUS) in cluster.logs("plain", "main"))
