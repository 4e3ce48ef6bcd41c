"""Tests jobs whose scripts fail or hang, and jobs whose pods cannot start."""

import re

from tests.e2e.harness.jobs import PlainJob


def test_a_hang_is_restarted_with_every_ranks_stack(cluster):
    job = PlainJob(cluster, ranksPerWorker=2, preload=["json"]).start()
    saved = job.save_now()

    job.hold("step", rank=2)
    job.patch(timeouts={"step": "2s"})

    end = job.await_end(1)
    job.patch(timeouts=None)
    job.release("step", rank=2)
    assert end["cause"] == "Hung"
    assert end["message"].endswith("in step")
    parts = re.split(r"^rank ([\d, ]+):$", end["log"], flags=re.MULTILINE)
    groups = zip(parts[1::2], parts[2::2], strict=True)
    stacks = {int(rank): stack for ranks, stack in groups for rank in ranks.split(",")}
    assert {rank: "in pause_at" in stack for rank, stack in stacks.items()} == {
        0: False,
        1: False,
        2: True,
        3: False,
    }
    assert all("in gather" in stacks[rank] for rank in (0, 1, 3))
    assert "Stack (most recent call first)" in cluster.logs(job.pod_name(1), "trainer")
    job.await_training(2)
    assert job.resumed_at(2) == saved
    job.finish()
    assert job.counts == (2, 0, 1)


def test_a_failed_preload_is_reported_in_an_event_and_the_job_still_runs(cluster):
    job = PlainJob(cluster, workers=1, preload=["json", "no_such_module"]).start()

    assert "importing no_such_module failed: ModuleNotFoundError" in job.await_event("ColdStart")
    job.finish()


def test_exit_codes_are_free_ordinary_or_fatal(cluster):
    job = PlainJob(cluster, exitCodes={"free": [42], "fatal": [43]}).start()

    for attempt, code in enumerate([42, 44, 0, 43], start=1):
        job.await_training(attempt)
        job.order("exit", rank=1, text=code)
        job.await_end(attempt)

    status = job.await_phase("Failed")
    assert [(end["cause"], end["rank"], end["exitCode"]) for end in status["history"]] == [
        ("FreeExit", 1, 42),
        ("RankFailed", 1, 44),
        ("RankFailed", 1, 0),  # Exiting 0 in the middle of the loop is a failure.
        ("Fatal", 1, 43),
    ]
    assert job.counts == (4, 0, 3)


def test_a_killed_launcher_is_a_failure_and_its_pod_is_replaced(cluster):
    job = PlainJob(cluster).start()
    saved, pod = job.save_now(), job.pod_name(0)

    job.process(0).kill()

    job.await_training(2)
    end = job.await_end(1)
    assert (end["cause"], end["worker"], end["exitCode"]) == ("RankFailed", 0, 137)
    assert job.pod_name(0) != pod
    assert job.resumed_at(2) == saved
    job.finish()
    assert job.counts == (2, 0, 1)


def test_a_finished_job_stays_as_it_ended_when_its_nodes_are_removed(cluster):
    failed, succeeded = PlainJob(cluster, "failed", maxFailures=1), PlainJob(cluster, "succeeded")
    failed.order("raise", rank=1)
    failed.apply()
    succeeded.start().finish()
    assert "rank 1 diverged" in failed.await_phase("Failed")["history"][-1]["log"]
    jobs = failed, succeeded
    for job in jobs:
        job.until(lambda j=job: {p["status"]["phase"].lower() for p in j.pods()} == {j.name})

    def outcome(job):
        status = job.status
        return status["phase"], status["message"], status["history"], job.journal("started")

    before = [outcome(job) for job in jobs]

    for node in {failed.node(1), succeeded.node(0)}:
        cluster.node(node).power_off()
        cluster.delete("node", node)
    cluster.delete("pods", None, gracePeriodSeconds=0)  # As the pod collector does, a minute later.
    cluster.operator.stop()
    cluster.operator.start()

    for job in jobs:
        job.await_pass()
    assert [outcome(job) for job in jobs] == before
    assert not cluster.list("pods")


def await_explanation(job, words):
    """Waits until the WorkersReady condition of a pending job contains `words`."""
    job.until(lambda: words in job.condition("WorkersReady")["message"], words)
    assert job.condition("WorkersReady")["status"] == "False"
    assert (job.status["phase"], job.status["failures"]) == ("Pending", 0)


def test_an_image_that_does_not_exist_is_named_in_the_status(cluster):
    job = PlainJob(cluster, trainer={"image": "missing:1"}).apply()

    await_explanation(job, 'failed to pull image "missing:1"')

    job.template["containers"][0]["image"] = cluster.image
    job.start().finish()
    assert job.counts == (1, 0, 0)


def test_a_refusal_by_admission_or_a_quota_is_named_in_the_status(cluster):
    def enforce(level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        cluster.patch("namespace", cluster.namespace, {"metadata": {"labels": labels}})

    enforce("restricted")
    job = PlainJob(cluster).apply()
    await_explanation(job, 'violates PodSecurity "restricted:latest"')
    enforce(None)
    job.await_training(1)

    quota = {"metadata": {"name": "tight"}, "spec": {"hard": {"pods": "1"}}}
    cluster.api.create("resourcequota", quota, cluster.namespace)
    job.until(lambda: cluster.get("resourcequota", "tight")["status"]["used"])
    cluster.evict(job.pod_name(1))
    await_explanation(job, "exceeded quota: tight")
    cluster.delete("resourcequota", "tight")

    job.await_training(2)
    job.finish()
    job.assert_no_step_lost()
