"""Tests each source of preemption notices and hints, and notices at awkward moments."""

import time

import pytest

from laststep_store.schema.records import LEASE_SECONDS
from tests.e2e.harness.background import relayed, watching
from tests.e2e.harness.jobs import SPOT_TAINT, PlainJob

REBALANCE_TAINT = "aws-node-termination-handler/rebalance-recommendation"


def await_commit(job, reason):
    """Waits until storage holds a checkpoint for this reason, and returns its step."""
    job.until(lambda: all(job.saves(rank)[-1][1] == reason for rank in job.ranks))
    step = job.saves()[-1][0]
    job.until(lambda: job.checkpoints()[-1]["step"] == step)
    return step


def assert_finishes_without_loss(job, preemptions):
    """Finishes the job, and checks that its preemptions cost no step and no failure."""
    job.finish()
    job.assert_no_step_lost()
    assert job.causes == ["Preempted"] * preemptions + ["Completed"]
    assert job.counts == (preemptions + 1, preemptions, 0)


def test_an_annotation_a_deletion_and_a_node_shutdown_each_lose_no_step(cluster):
    job = PlainJob(cluster).start()

    node = job.node(1)
    cluster.annotate(node, "45s the fan is failing")
    job.await_training(2)
    assert job.node(1) != node
    assert job.await_end(1)["node"] == node
    assert "45" in job.await_event("Notice")
    cluster.annotate(node, None)

    cluster.delete("pod", job.pod_name(1))
    job.await_training(3)

    node = job.node(0)
    cluster.node(node).shut_down()
    job.await_training(4)
    assert job.await_end(3)["node"] == node

    assert_finishes_without_loss(job, preemptions=3)


def test_sigterm_on_one_pod_saves_the_whole_job_without_the_operator(cluster):
    job = PlainJob(cluster, ranksPerWorker=2).start()
    cluster.operator.stop()

    job.process(1).terminate()

    step = await_commit(job, "preemption")
    cluster.operator.start()
    job.await_training(2)
    assert job.resumed_at(2) == step
    assert_finishes_without_loss(job, preemptions=1)


def test_an_eviction_saves_the_job_with_no_taint_and_no_operator(cluster):
    job = PlainJob(cluster).start()
    cluster.operator.stop()

    cluster.drain(job.node(0))  # This drains the coordinator, and returns once its pod is gone.

    [saved] = job.checkpoints()
    assert (saved["step"], saved["reason"]) == (job.steps()[-1], "preemption")
    cluster.operator.start()
    job.await_training(2)
    assert_finishes_without_loss(job, preemptions=1)


def test_the_scheduler_preempts_a_worker(cluster):
    urgent = {"metadata": {"name": cluster.namespace}, "value": 1000}
    cluster.api.create("priorityclass", urgent)
    job = PlainJob(cluster, trainer={"resources": {"limits": {"nvidia.com/gpu": 1}}}).start()
    node = job.node(1)
    greedy = {"name": "main", "image": cluster.image, "command": ["sleep", "1000"]}
    spec = {
        "priorityClassName": cluster.namespace,
        "nodeSelector": {"kubernetes.io/hostname": node},
        "containers": [greedy | {"resources": {"limits": {"nvidia.com/gpu": 8}}}],
    }

    cluster.api.create("pod", {"metadata": {"name": "urgent"}, "spec": spec}, cluster.namespace)

    job.await_training(2)
    job.until(lambda: cluster.get("pod", "urgent")["status"]["phase"] == "Running")
    assert job.node(1) != node
    assert_finishes_without_loss(job, preemptions=1)


def test_notices_on_all_nodes_at_once_cost_one_save_and_one_restart(cluster):
    job = PlainJob(cluster).start()

    for node in cluster.nodes:
        cluster.taint(node, SPOT_TAINT)

    job.await_end(1)
    job.until(lambda: job.condition("WorkersReady")["reason"] == "Blocked")
    for node in cluster.nodes:
        cluster.untaint(node, SPOT_TAINT)
    job.await_training(2)
    assert [reason for _, reason in job.saves()] == ["preemption"]
    assert_finishes_without_loss(job, preemptions=1)


def test_a_notice_that_is_withdrawn_before_its_round_is_decided_stops_nothing(cluster):
    job = PlainJob(cluster).start()
    node, voter = job.node(0), job.process(1, RANK="1")
    voter.suspend()
    cluster.annotate(node, "now")
    job.await_event("Notice")

    with watching(job) as records:
        assert records.wait_for(lambda record_cache: record_cache.rounds.open, cluster.patience)
        cluster.annotate(node, None)
        assert records.wait_for(lambda record_cache: not record_cache.rounds.open, cluster.patience)
    voter.resume()

    job.await_steps(1)
    assert_finishes_without_loss(job, preemptions=0)


def test_a_notice_that_is_withdrawn_during_its_save_replaces_no_pod(cluster):
    job = PlainJob(cluster).start()
    node, pods = job.node(1), [job.pod_name(0), job.pod_name(1)]
    job.hold("save")
    cluster.annotate(node, "now")
    job.await_held("save", attempt=1)

    cluster.annotate(node, None)
    job.await_pass()
    job.release("save")

    job.await_training(2)
    assert [job.pod_name(0), job.pod_name(1)] == pods
    assert_finishes_without_loss(job, preemptions=1)


@pytest.mark.parametrize("point", ["start", "load"])
def test_a_notice_during_a_restart_loses_no_step(cluster, point):
    job = PlainJob(cluster).start()
    job.hold(point)
    first, second = job.node(0), job.node(1)
    cluster.taint(first, SPOT_TAINT)
    job.await_held(point, attempt=2)
    cluster.untaint(first, SPOT_TAINT)

    cluster.taint(second, SPOT_TAINT)

    job.await_event("Notice", 2)
    if point == "start":
        job.await_end(2)  # With nothing to save, it need not wait for the ranks.
    job.release(point)
    job.until(lambda: job.status["attempts"] == 3)
    job.await_training(3)
    assert second not in (job.node(0), job.node(1))
    assert_finishes_without_loss(job, preemptions=2)


def test_a_slow_save_under_a_shell_commits_within_the_grace_period(cluster):
    # With a second command, the shell stays as the rank's parent.
    command = ["bash", "-c", "python /shared/job/plain.py /shared/job; exit $?"]
    job = PlainJob(cluster, trainer={"command": command}, pod={"terminationGracePeriodSeconds": 60})
    job.start().hold("save")

    cluster.delete("pod", job.pod_name(0))

    job.await_held("save", attempt=1)
    time.sleep(1.5 * LEASE_SECONDS)  # The save outlasts a lease, a round and a clean-up.
    job.release("save")
    job.await_training(2)
    assert_finishes_without_loss(job, preemptions=1)


def test_notices_before_the_first_step_and_in_a_long_evaluation_cost_no_failure(cluster):
    job = PlainJob(cluster, maxFailures=0)
    job.hold("start")
    job.apply().await_held("start", attempt=1)

    cluster.delete("pod", job.pod_name(1), gracePeriodSeconds=3)

    early = job.await_end(1)
    assert (early["cause"], early["stepsLost"]) == ("Preempted", 0)
    job.release("start")
    job.await_training(2)
    saved = job.save_now()
    job.hold("evaluation", rank=0)
    job.await_held("evaluation", attempt=2)
    reached = job.steps()[-1]
    job.until(lambda: job.status["step"] == reached)

    cluster.delete("pod", job.pod_name(1), gracePeriodSeconds=3)

    late = job.await_end(2)
    job.release("evaluation", rank=0)
    assert (late["cause"], late["stepsLost"]) == ("Preempted", reached - saved)
    assert "the save was missed: a rank was still in section:evaluation" in late["message"]
    job.await_training(3)
    assert job.resumed_at(3) == saved
    job.finish()
    assert job.counts == (3, 2, 0)


@pytest.mark.parametrize("hint", ["rebalance", "cordon", "annotation"])
def test_a_hint_costs_one_save_and_a_later_notice_another(cluster, hint):
    job = PlainJob(cluster).start()
    node = job.node(1)

    {
        "rebalance": lambda: cluster.taint(node, REBALANCE_TAINT),
        "cordon": lambda: cluster.cordon(node),
        "annotation": lambda: cluster.annotate(node, "hint the fan is failing"),
    }[hint]()

    job.until(lambda: job.status["lastCheckpoint"]["reason"] == "hint")
    job.await_pass()
    job.await_steps(1, count=10)
    assert job.counts == (1, 0, 0)
    cluster.taint(node, SPOT_TAINT)
    job.await_training(2)
    assert_finishes_without_loss(job, preemptions=1)
    assert [reason for _, reason in job.saves()] == ["hint", "preemption", "final"]


def test_a_taint_is_relayed_after_the_watch_goes_silent(cluster, tmp_path):
    with relayed(cluster.operator_access, tmp_path / "kubeconfig") as mute:
        cluster.operator.stop()
        cluster.operator.start(KUBECONFIG=str(tmp_path / "kubeconfig"))
        job = PlainJob(cluster).start()
        node = job.node(1)

        mute()
        cluster.taint(node, SPOT_TAINT)
        tainted_at = time.monotonic()

        await_commit(job, "preemption")
        seconds = time.monotonic() - tainted_at
        print(f"from the taint to the commit: {seconds:.1f} s")
        assert seconds < 120, "the notice that this taint gives has run out"
        job.await_training(2)
        assert_finishes_without_loss(job, preemptions=1)
        cluster.operator.stop()
