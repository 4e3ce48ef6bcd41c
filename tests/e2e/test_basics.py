"""Tests the main paths through a job, in ways that also work on real kubelets."""

import pytest

from tests.e2e.harness.jobs import SPOT_TAINT, PlainJob

pytestmark = [pytest.mark.kubelet, pytest.mark.timeout(1800)]


def await_pod_phases(job, phase):
    job.until(lambda: [pod["status"]["phase"] for pod in job.pods()] == [phase] * 2)


def test_a_job_succeeds(cluster):
    job = PlainJob(cluster, checkpoint={"everySteps": 5, "keep": 2}).start()
    job.until(lambda: job.status["lastCheckpoint"]["step"] >= 15)

    status = job.finish()

    cluster.kubectl("wait", "--for=condition=Succeeded", "trainingjob/job", "--timeout=60s")
    assert job.counts == (1, 0, 0)
    job.assert_no_step_lost()
    _, last = job.checkpoints()
    assert (last["step"], last["reason"]) == (status["step"], "final")
    assert last["uuid"] == status["lastCheckpoint"]["uuid"]
    await_pod_phases(job, "Succeeded")


@pytest.mark.parametrize(
    ("worker", "take_away"),
    [
        pytest.param(0, lambda cluster, node: cluster.drain(node), id="drain"),
        pytest.param(1, lambda cluster, node: cluster.taint(node, SPOT_TAINT), id="taint"),
    ],
)
def test_a_job_that_loses_a_node_goes_on_from_the_sync_step(cluster, worker, take_away):
    job = PlainJob(cluster).start()
    node, survivor = job.node(worker), job.pod(1 - worker)
    assert survivor["spec"]["nodeName"] != node

    take_away(cluster, node)

    job.await_training(2)
    sync_step = job.resumed_at(2)
    assert [job.saves(rank)[-1] for rank in job.ranks] == [(sync_step, "preemption")] * 2
    assert job.node(worker) != node
    in_place = job.pod(1 - worker)
    assert in_place["metadata"]["uid"] == survivor["metadata"]["uid"]
    assert in_place["status"]["containerStatuses"] == survivor["status"]["containerStatuses"]
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (2, 1, 0)
    assert job.causes == ["Preempted", "Completed"]


def test_a_failing_script_ends_failed_with_its_last_lines(cluster):
    job = PlainJob(cluster, maxFailures=1).start()

    job.order("raise", rank=1)

    status = job.await_phase("Failed")
    assert job.counts == (2, 0, 2)
    for end in status["history"]:
        assert (end["cause"], end["rank"], end["exitCode"]) == ("RankFailed", 1, 1)
        assert "the loss is not a number" in end["log"]
        assert "ArithmeticError: rank 1 diverged" in end["log"]
    await_pod_phases(job, "Failed")
    assert "rank 1 diverged" in cluster.logs(job.pod_name(1), "trainer")


def test_a_trainer_without_root_runs_in_a_restricted_namespace(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.patch("namespace", cluster.namespace, {"metadata": {"labels": labels}})
    user = {"runAsNonRoot": True, "runAsUser": 1234, "runAsGroup": 1234}
    job = PlainJob(
        cluster,
        checkpoint={"everySteps": 5, "keep": 1},
        pod={
            "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
            "volumes": [cluster.claim("shared")],
        },
        trainer={
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }
        },
    ).start()
    job.until(lambda: job.status["lastCheckpoint"])

    job.finish()

    # The sidecar could read the trainer's private files, and delete them.
    assert job.counts == (1, 0, 0)
    assert len(list(job.folder.glob("checkpoints/*/state-0"))) == 1
    assert job.status["lastCheckpoint"]["reason"] == "final"
