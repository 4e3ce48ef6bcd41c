"""Tests a worker whose processes all stop, while its node and its kubelet live on."""

import pytest

from tests.e2e.harness.jobs import SIDECAR, PlainJob


@pytest.mark.parametrize("containers", [["trainer", SIDECAR], ["trainer"]], ids="+".join)
def test_a_frozen_worker_is_replaced_on_another_node(cluster, containers):
    job = PlainJob(cluster).start()
    saved, pod, node = job.save_now(), job.pod_name(0), job.node(0)

    for container in containers:
        for process in cluster.processes(pod, container):
            process.suspend()

    end = job.await_end(1)
    assert (end["cause"], end["faultyNodes"]) == ("WorkerLost", [node])
    assert "is frozen" in end["message"]
    job.await_training(2)
    assert job.node(0) != node
    assert job.resumed_at(2) >= saved
    job.finish()
    assert job.counts == (2, 1, 0)
