"""Tests that a job recovers from workers that are lost without a notice."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.e2e.harness import links, returning_nodes
from tests.e2e.harness.background import watching
from tests.e2e.harness.jobs import SPOT_TAINT, PlainJob


def test_a_node_that_dies_silently_is_noticed_through_its_lease(cluster):
    job = PlainJob(cluster).start()
    saved, node, survivor = job.save_now(), job.node(1), job.pod_name(0)
    uid = job.pod(1)["metadata"]["uid"]

    with watching(job) as records:
        cluster.node(node).power_off()
        assert records.wait_for(
            lambda record_cache: uid not in record_cache.alive, cluster.patience
        )
    lapsed_at = time.monotonic()

    job.until(lambda: job.status["attempts"] == 2)
    print(f"from the lease's lapse to Running: {time.monotonic() - lapsed_at:.1f} s")
    job.await_training(2)
    # Kubernetes itself would have given the pod up only minutes later.
    assert "TaintManagerEviction" not in {each["reason"] for each in cluster.list("events")}
    assert job.node(1) != node
    assert job.pod_name(0) == survivor
    end = job.await_end(1)
    assert (end["cause"], end["worker"], end["node"]) == ("WorkerLost", 1, node)
    assert job.resumed_at(2) == saved
    job.finish()
    assert job.counts == (2, 1, 0)


def test_nodes_that_stop_answering_packets(tmp_path):
    checks = Path(__file__).with_name("check_cut_links.py")
    command = sys.executable, "-m", "pytest", "-qs", f"--basetemp={tmp_path}", checks
    subprocess.run(links.in_own_network(*command), check=True)


def test_interruptions_are_free_and_an_exception_is_not(cluster):
    job = PlainJob(cluster, maxFailures=0).start()

    node = job.node(0)
    cluster.taint(node, SPOT_TAINT)
    job.await_training(2)
    cluster.untaint(node, SPOT_TAINT)

    cluster.evict(job.pod_name(1))
    job.await_training(3)

    job.patch(suspend=True)
    job.await_phase("Suspended")
    job.await_no_pods()  # Old pods' anti-affinity could push the new pods onto one node.
    job.patch(suspend=False)
    job.await_training(4)

    # The survivor has exited 1 before anything is known of the loss.
    assert job.node(0) != job.node(1)
    node, survivor = cluster.node(job.node(1)), job.process(0, RANK="0")
    node.power_off()
    survivor.wait(cluster.patience)
    job.until(lambda: "Traceback" in cluster.logs(job.pod_name(0), "trainer"))
    job.await_training(5)
    node.power_on()

    # This node runs the coordinator, and is back before its lease has expired.
    node, survivor = cluster.node(job.node(0)), job.process(1, RANK="1")
    node.power_off()
    survivor.wait(cluster.patience)
    node.power_on()
    job.await_training(6)

    assert job.causes == ["Preempted", "Preempted", "Suspended", "WorkerLost", "WorkerLost"]
    assert job.counts == (6, 4, 0)
    job.order("raise", rank=1)
    assert "rank 1" in job.await_phase("Failed")["message"]
    assert job.counts == (6, 4, 1)


def test_a_node_that_thaws_after_its_replacement_has_started_commits_nothing(cluster):
    job = PlainJob(cluster, checkpoint={"everySteps": 5, "keep": 1}).start()
    job.until(lambda: job.status["lastCheckpoint"])
    # A coordinator that is frozen during a save could do the most damage when it thaws.
    job.hold("save", rank=0)
    job.await_held("save", attempt=1)
    node, stuck = cluster.node(job.node(0)), job.pod_name(0)
    zombies = cluster.processes(stuck, "trainer")
    node.freeze()
    job.release("save", rank=0)

    job.await_training(2)
    assert "deletionTimestamp" in cluster.get("pod", stuck)["metadata"]
    before = returning_nodes.hold_after_a_new_commit(job)

    node.thaw()

    returning_nodes.assert_pod_ends_without_a_commit(job, stuck, zombies, before)


def test_survivors_wait_for_a_replacement_that_stays_pending(cluster):
    job = PlainJob(cluster, workers=4, maxFailures=0).start()
    survivors = [job.pod_name(worker) for worker in (0, 1, 3)]
    for node in cluster.nodes:
        cluster.taint(node, "example.com/full")

    cluster.delete("pod", job.pod_name(2), gracePeriodSeconds=0)

    job.until(lambda: job.condition("WorkersReady")["reason"] == "Blocked")
    job.patch(timeouts={"startup": "1s"})
    time.sleep(4)  # Outlasts the start-up timeout, which must not fire.
    job.await_pass()
    assert job.counts == (1, 1, 0)
    assert [len(cluster.processes(pod, "trainer")) for pod in survivors] == [1, 1, 1]
    job.patch(timeouts=None)
    for node in cluster.nodes:
        cluster.untaint(node, "example.com/full")
    job.await_training(2)
    assert [job.pod_name(worker) for worker in (0, 1, 3)] == survivors
    job.finish()
    assert job.counts == (2, 1, 0)


def test_new_ranks_never_meet_the_old_rendezvous_server(cluster):
    job = PlainJob(cluster).start()
    survivor, environ = job.pod_name(0), job.process(0, RANK="0").environ()
    old_address = environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
    for node in cluster.nodes:
        cluster.taint(node, "example.com/full")
    cluster.evict(job.pod_name(1))
    job.await_end(1)
    job.until(lambda: len(cluster.processes(survivor, "trainer")) == 1)

    with socket.create_server(old_address) as old_server:
        for node in cluster.nodes:
            cluster.untaint(node, "example.com/full")
        job.await_training(2)

        old_server.setblocking(False)
        with pytest.raises(BlockingIOError):
            old_server.accept()
    assert job.pod_name(0) == survivor
    job.finish()
    assert job.counts == (2, 1, 0)
