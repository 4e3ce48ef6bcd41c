"""Tests a machine shutdown that sends SIGTERM to every process of a pod without warning."""

import signal

from tests.e2e.harness.jobs import PlainJob


def test_sigterm_to_every_process_of_the_coordinators_pod_loses_no_step(cluster):
    command = ["sh", "-c", "python /shared/job/plain.py /shared/job | cat"]
    job = PlainJob(cluster, trainer={"command": command}, ranksPerWorker=2, handoverTimeout="5m")
    job.start()
    pod = cluster.node(job.node(0)).pods[job.pod(0)["metadata"]["uid"]]

    for sandbox in pod.sandboxes():
        sandbox.send_to_all(signal.SIGTERM)

    job.await_training(2)
    saved = job.checkpoints()[-1]
    assert (saved["step"], saved["reason"]) == (job.resumed_at(2), "preemption")
    sidecar = pod.containers["laststep-sidecar"]
    assert [run.exit_code for run in sidecar.runs] == [0], "it stayed, and then left by itself"
    job.finish()
    job.assert_no_step_lost()
    assert job.causes == ["Preempted", "Completed"]
