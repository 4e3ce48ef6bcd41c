"""Tests that a job whose loss becomes NaN keeps its last finite checkpoint and fails."""

from tests.cli.user import User
from tests.e2e.harness.jobs import PlainJob


def test_a_job_that_diverges_fails_and_goes_on_from_its_last_finite_checkpoint(cluster):
    job = PlainJob(cluster, checkpoint={"keep": 1}).start()
    editor = User.with_role(cluster.control_plane, cluster.namespace, "edit")
    good = job.save_now()
    way_back = f"laststep rollback job {good} -n {cluster.namespace}"

    job.order("diverge")

    assert way_back in job.await_event("NotFinite")
    assert job.condition("Finite")["reason"] == "LossNotFinite"
    assert editor.run("list", "-c", "metric:loss", "--no-headers").strip() == "nan"
    for _ in range(3):
        editor.run("save", "job")
    assert job.condition("Finite")["reason"] == "CheckpointNotFinite"
    step = "laststep_checkpoint_last_finite_step"
    assert cluster.operator.metric(step, namespace=cluster.namespace) == good

    job.order("finish")
    status = job.await_phase("Failed")
    assert way_back in status["message"]
    kept = [(each["step"], each["not_finite"] is None) for each in job.checkpoints()]
    assert (kept[0], kept[-1]) == ((good, True), (status["step"], False))

    job.withdraw("diverge")
    job.withdraw("finish")
    editor.run("rollback", "job", good)
    editor.run("retry", "job")
    job.await_training(2)
    assert job.resumed_at(2) == good
    job.finish()
    assert job.condition("Finite")["status"] == "True"
