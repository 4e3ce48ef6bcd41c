"""Tests edits that cannot run, and a job that is applied again over its orphaned pods."""

from tests.e2e.harness.jobs import SPOT_TAINT, PlainJob


def await_refusal(job, words):
    """Waits until the EditAccepted condition is False with `words` in its message."""

    def refused():
        if job.causes:
            raise RuntimeError(f"the edit ended the attempt: {job.causes}")
        condition = job.condition("EditAccepted")
        return condition["status"] == "False" and words in condition["message"]

    job.until(refused, f"a condition that says {words}")


def test_a_job_trains_on_through_invalid_edits_and_applies_the_corrected_one(cluster):
    job = PlainJob(cluster).start()
    trainer = job.template["containers"][0]
    good = dict(trainer)

    for typo, words in [
        ({"imagePullPolicy": "always"}, "spec.containers[0].imagePullPolicy"),
        ({"workdir": "/shared"}, 'unknown field "spec.containers[0].workdir"'),
        ({"image": "missing:1"}, "spec.template.spec.containers[0].image"),
    ]:
        job.template["containers"][0] = good | typo
        job.apply()
        await_refusal(job, words)
        job.await_training(1)

    cluster.taint(job.node(1), SPOT_TAINT)
    job.await_training(2)
    assert job.condition("EditAccepted")["status"] == "False"

    job.template["containers"][0] = good | {"args": ["--rate=0.1"]}
    job.apply()
    job.await_training(3)
    assert job.journal("started")[-1]["arguments"] == ["--rate=0.1"]
    job.until(lambda: not cluster.list("pods", "laststep.dev/image-check"))
    job.finish()
    job.assert_no_step_lost()
    assert job.causes == ["Preempted", "SpecChanged", "Completed"]


def test_a_job_applied_over_its_orphaned_pods_resumes_from_their_last_step(cluster):
    job = PlainJob(cluster, handoverTimeout="5m").start()
    orphans = {pod["metadata"]["uid"] for pod in job.pods()}
    cluster.kubectl("delete", "trainingjob", job.name, "--cascade=orphan")
    job.await_steps(1)

    job.apply()

    assert "of an earlier run" in job.await_event("Resumed")
    job.await_training(1)
    job.until(lambda: not orphans & {pod["metadata"]["uid"] for pod in job.pods()})
    job.finish()
    job.assert_no_step_lost()
    assert job.counts == (1, 0, 0)
