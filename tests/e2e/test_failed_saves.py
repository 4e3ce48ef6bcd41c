"""Tests that no step is lost when a job is interrupted while its volume refuses writes."""

import contextlib

from tests.cli.user import User
from tests.e2e.harness.jobs import SPOT_TAINT, PlainJob


def failed_saves(job):
    return sum(" failed " in line for line in job.status["chronicle"]["saves"])


@contextlib.contextmanager
def unwritable(job, tries, purpose):
    """Makes the volume refuse writes from the start of the block until `tries` saves fail.

    It also checks that the attempt keeps running, and that the status names `purpose`.
    """
    attempt, before = job.status["attempts"], failed_saves(job)
    (job.folder / "checkpoints").chmod(0o555)
    try:
        yield
        job.until(lambda: failed_saves(job) >= before + tries, f"{tries} saves to fail")
        job.until(lambda: purpose in job.status["message"], purpose)
        status = job.status
        assert "Permission denied" in status["message"]
        assert (status["phase"], status["attempts"]) == ("Running", attempt)
        if purpose != "the final save":
            job.await_steps(attempt)
    finally:
        (job.folder / "checkpoints").chmod(0o777)


def test_a_notice_a_suspension_an_edit_a_resize_and_the_end_all_wait_for_their_save(cluster):
    job = PlainJob(cluster, maxFailures=0, handoverTimeout="5m", checkpoint={"every": "auto"})
    job.start()
    job.until(lambda: job.status["lastCheckpoint"]["reason"] == "periodic", "the early first save")

    node = job.node(1)
    with unwritable(job, 6, SPOT_TAINT):
        cluster.taint(node, SPOT_TAINT)
    job.await_training(2)
    cluster.untaint(node, SPOT_TAINT)

    with unwritable(job, 2, "the job is being suspended"):
        job.patch(suspend=True)
    job.await_phase("Suspended")
    job.patch(suspend=False)
    job.await_training(3)

    with unwritable(job, 2, "the spec has changed"):
        job.patch(template={"metadata": {"labels": {"edited": "yes"}}})
    job.await_training(4)

    with unwritable(job, 2, "more workers are ready"):
        job.patch(workers=3)
    job.await_training(5)

    with unwritable(job, 2, "the final save"):
        job.order("finish")
    status = job.await_phase("Succeeded")
    assert job.causes == ["Preempted", "Suspended", "SpecChanged", "Resized", "Completed"]
    assert job.steps() == list(range(1, status["step"] + 1))
    assert (status["totals"]["stepsLost"], job.checkpoints()[-1]["step"]) == (0, status["step"])


def test_a_suspension_that_waits_can_be_withdrawn_or_forced(cluster):
    job = PlainJob(cluster, workers=1).start()
    editor = User.with_role(cluster.control_plane, cluster.namespace, "edit")
    saved = job.save_now()
    (job.folder / "checkpoints").chmod(0o555)

    output = editor.refused("suspend", "job", "--timeout", "5s")
    assert "the request stands" in output
    job.until(lambda: f"suspend job -n {cluster.namespace} --force" in job.status["message"])
    job.patch(suspend=False)
    job.until(lambda: job.status["message"] == "training")
    job.await_steps(1)

    output = editor.run("suspend", "job", "--force")
    assert output == f"job: suspended; it will resume from step {saved}\n"
    end = job.await_end(1)
    assert (end["cause"], end["stepsLost"]) == ("Suspended", end["step"] - saved)
    assert "given up by force" in end["message"]
