"""Checks that a lost node which comes back changes no checkpoint.

The job is a `PlainJob` that saves every 5 steps and keeps one checkpoint.
"""

import psutil


def hold_after_a_new_commit(job):
    """Holds the second attempt once it has committed all its saves, and returns the checkpoints."""
    job.until(lambda: job.status["lastCheckpoint"]["step"] > job.resumed_at(2) + 5)
    job.hold("step", rank=0)
    job.await_held("step", attempt=2)
    last_save = job.steps(attempt=2)[-1] // 5 * 5
    job.until(lambda: [each["step"] for each in job.checkpoints()] == [last_save])
    return job.checkpoints()


def assert_pod_ends_without_a_commit(job, pod_name, processes, checkpoints):
    """Waits until the returned pod is gone, and has the held job run to its end."""
    assert not psutil.wait_procs(processes, job.cluster.patience)[1]
    job.until(lambda: not job.cluster.exists("pod", pod_name))
    assert job.checkpoints() == checkpoints
    job.release("step", rank=0)
    job.finish()
    assert job.causes == ["WorkerLost", "Completed"]
    assert job.counts == (2, 1, 0)
