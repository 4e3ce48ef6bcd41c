"""Tests that jobs survive faults in laststep itself: the operator, etcd and the sidecars."""

import time

import pytest

from laststep_store.schema import keys
from tests.e2e.harness.background import watching
from tests.e2e.harness.jobs import SIDECAR, SPOT_TAINT, PlainJob


def assert_undisturbed(job):
    """Finishes the job, and checks that it needed one attempt and lost no step."""
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (1, 0, 0)


def await_fresh_commit(job):
    """Waits until a step that the job has not yet run is committed."""
    reached = job.steps()[-1]
    job.until(lambda: job.status["lastCheckpoint"]["step"] > reached)


def test_training_and_saving_go_on_while_the_operator_is_down(cluster):
    job = PlainJob(cluster, checkpoint={"every": "1s"}).start()

    cluster.operator.kill()

    reached = job.steps()[-1]
    job.until(lambda: sum(each["step"] > reached for each in job.checkpoints()) >= 2)
    cluster.operator.start()
    await_fresh_commit(job)
    assert_undisturbed(job)


def test_training_goes_on_while_etcd_is_down_and_its_saves_are_committed_afterwards(cluster):
    job = PlainJob(cluster, checkpoint={"everySteps": 25, "keep": 1000}).start()

    cluster.store.kill(cluster.store.leader())
    await_fresh_commit(job)
    cluster.store.kill()

    job.until(lambda: job.condition("StoreReachable")["status"] == "False")
    job.await_steps(1, count=100)  # Longer than a lease.
    cluster.store.start()
    await_fresh_commit(job)
    assert_undisturbed(job)
    *periodic, last = (each["step"] for each in job.checkpoints())
    assert periodic[: (last - 1) // 25] == list(range(25, last, 25))


def test_training_goes_on_while_sidecars_are_down(cluster):
    job = PlainJob(cluster, checkpoint={"everySteps": 25}).start()
    uid = job.pod(0)["metadata"]["uid"]

    with watching(job) as records:
        coordinator = job.process(0, SIDECAR)
        coordinator.suspend()
        assert records.wait_for(
            lambda record_cache: uid not in record_cache.alive, cluster.patience
        )
    job.await_pass()
    job.await_steps(1, count=10)
    reached = job.steps()[-1]
    job.until(lambda: job.status["step"] >= reached, "the status to follow the other worker")
    coordinator.kill()
    job.process(1, SIDECAR).kill()

    await_fresh_commit(job)
    assert_undisturbed(job)


@pytest.mark.parametrize("fate", ["wiped", "restored"])
def test_wiping_or_restoring_etcd_loses_no_checkpoint(cluster, fate):
    job = PlainJob(cluster, maxFailures=0, checkpoint={"keep": 1}).start()
    job.save_now()
    snapshot = cluster.store.snapshot()
    cluster.evict(job.pod_name(1))
    job.await_training(2)
    saved = job.save_now()

    if fate == "wiped":
        cluster.store.wipe()
    else:
        cluster.store.restore(snapshot)

    assert job.await_end(2)["cause"] == "StoreReset"
    job.await_training(3)
    assert job.resumed_at(3) == saved
    status = job.finish()
    assert job.counts == (3, 1, 0)
    assert [each["step"] for each in job.checkpoints()] == [status["step"]]


def test_a_standby_operator_takes_over_in_the_middle_of_a_notice(cluster):
    job = PlainJob(cluster).start()
    standby = cluster.add_operator()
    assert standby.metric("laststep_operator_leader") == 0
    job.hold("save")
    cluster.taint(job.node(1), SPOT_TAINT)
    job.await_held("save", attempt=1)

    cluster.operator.kill()
    killed_at = time.monotonic()
    job.release("save")

    job.until(lambda: standby.metric("laststep_operator_leader") == 1)
    print(f"from the kill to the take-over: {time.monotonic() - killed_at:.1f} s")
    job.await_training(2)
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (2, 1, 0)
    assert (len(job.events("Notice")), len(job.events("Preempted"))) == (1, 1)
    saves = "laststep_checkpoint_save_duration_seconds_count"
    assert standby.metric(saves, namespace=cluster.namespace, reason="preemption") == 1


def test_broken_jobs_do_not_stall_a_healthy_one(cluster):
    prefix = keys.JobKey(cluster.namespace, "garbled").prefix
    for name in (
        keys.ATTEMPT,
        keys.CHECKPOINT_STATE,
        keys.SAVE_METRICS,
        keys.REPORTS + "x",
        keys.COMMITS + "x",
    ):
        cluster.store.etcdctl("put", prefix + name, '{"token": [')
    garbled = PlainJob(cluster, "garbled", workers=1).apply()
    refused = PlainJob(cluster, "refused", trainer={"ports": [{"containerPort": 99999}]}).apply()
    crashing = PlainJob(cluster, "crashing", workers=1, python="no-such-python", maxFailures=0)
    crashing.apply()
    healthy = PlainJob(cluster, "healthy").start()

    cluster.evict(healthy.pod_name(1))

    healthy.await_training(2)
    healthy.finish()
    healthy.assert_no_step_lost()
    assert "containerPort" in refused.status["message"]
    assert "no-such-python" in crashing.await_phase("Failed")["history"][-1]["log"]
    garbled.await_training(1)
    garbled.finish()
