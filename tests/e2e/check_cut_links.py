"""Tests jobs whose nodes stop answering packets.

`test_lost_workers.py` runs this file in a network namespace of its own.
"""

import time

from tests.e2e.harness import returning_nodes
from tests.e2e.harness.background import watching
from tests.e2e.harness.jobs import PlainJob

FULL = "example.com/full"


def test_a_job_trains_on_after_network_faults_that_pass(cluster):
    job = PlainJob(cluster, workers=3, maxFailures=0).start()
    pods, node = {job.pod_name(worker) for worker in range(3)}, cluster.node(job.node(0))
    for name in cluster.nodes:
        cluster.taint(name, FULL)

    with node.disconnected():
        time.sleep(1)
    job.await_steps(1)
    with node.disconnected():
        job.await_event("WorkerUnreachable")
        job.until(lambda: len(job.pods()) == 4)
    job.await_steps(1)

    job.until(lambda: {pod["metadata"]["name"] for pod in job.pods()} == pods)
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (1, 0, 0)


def test_a_power_cut_is_noticed_by_probes_and_the_node_commits_nothing_when_it_returns(cluster):
    job = PlainJob(
        cluster, spares=1, maxFailures=0, checkpoint={"everySteps": 5, "keep": 1}
    ).start()
    with watching(job) as records:
        assert records.wait_for(
            lambda cache: sum(report.attached for report in cache.reports.values()) == 3,
            cluster.patience,
        )
    job.until(lambda: job.status["lastCheckpoint"])
    job.hold("save", rank=0)
    job.await_held("save", attempt=1)
    node, lost = cluster.node(job.node(0)), job.pod(0)["metadata"]
    zombies = cluster.processes(lost["name"], "trainer")

    with watching(job) as records, node.disconnected():
        cut_at = time.monotonic()
        node.freeze()
        job.release("save", rank=0)
        for what, condition in {
            "noticed": lambda cache: lost["uid"] in cache.peers.unreachable,
            "ending": lambda cache: cache.attempt.ending_since or cache.attempt.number == 2,
            "replaced": lambda cache: cache.attempt.number == 2,
            "training": lambda cache: cache.rounds and cache.rounds.gate == "open",
        }.items():
            assert records.wait_for(condition, cluster.patience)
            print(f"{what} after {time.monotonic() - cut_at:.1f} s")
        job.await_training(2)
        before = returning_nodes.hold_after_a_new_commit(job)
    node.thaw()

    returning_nodes.assert_pod_ends_without_a_commit(job, lost["name"], zombies, before)
