"""Tests that the GPT example survives losing two nodes and a rank, with unchanged weights."""

import re
import shutil

import pytest
import yaml

from laststep.launcher.forkserver.forking import PROCESS_NAME
from tests.e2e.harness.jobs import SPOT_TAINT, Job, spread, write_whole
from tests.e2e.harness.prometheus import prometheus
from tests.e2e.harness.sandbox import CHECKOUT
from tests.e2e.trainers import leashed

STEPS = 150
SAVES = "laststep_checkpoint_save_duration_seconds_count"


class Gpt(Job):
    """The job of examples/gpt, with a step limit at which it waits for the next fault."""

    def __init__(self, cluster, name, limit):
        self.folder = cluster.volume.path / f"{name}-leash"
        self.folder.mkdir()
        shutil.copy(leashed.__file__, self.folder)
        self.allow(limit)
        manifest = yaml.safe_load((CHECKOUT / "examples/gpt/job.yaml").read_text())
        manifest["metadata"]["name"] = name
        manifest["spec"]["checkpoint"]["path"] = f"/checkpoints/{name}"
        manifest["spec"]["checkpoint"]["frequentSavePercent"] = 0  # the kill is to lose 20 steps
        pod = manifest["spec"]["template"]["spec"]
        pod["affinity"] = spread(name)
        [trainer] = pod["containers"]
        inside = f"/checkpoints/{self.folder.name}"
        trainer["command"][1:1] = [f"{inside}/leashed.py", inside]
        trainer["workingDir"] = str(CHECKOUT)
        super().__init__(cluster, manifest, cluster.volume.path / name)

    def allow(self, limit):
        """Lets the ranks train up to the step `limit`."""
        write_whole(self.folder / "limit", limit)

    def await_step(self, step):
        self.until(lambda: len(list(self.folder.glob(f"waiting-{step}-*"))) == 4, f"step {step}")

    def await_switch(self, step):
        """Waits for the save at this step, on which both rounds of a held job's handover fall."""
        self.until(lambda: self.status["message"] == f"saving at step {step} (preemption)")

    def weights(self):
        """Waits for the job to succeed, and returns the digest of its weights."""
        self.await_phase("Succeeded")
        output = self.cluster.logs(self.pod_name(0), "trainer")
        return re.search("weights sha256: ([0-9a-f]{64})", output)[1]


@pytest.mark.timeout(1800)
def test_gpt_survives_a_taint_a_drain_and_a_kill(cluster, tmp_path):
    cluster.patience = 600
    cluster.claim("checkpoints")
    job = Gpt(cluster, "gpt", limit=30).apply()

    job.await_step(30)
    tainted, first_pod = job.node(1), job.pod_name(0)
    cluster.taint(tainted, SPOT_TAINT)
    job.await_switch(31)
    job.allow(70)

    job.await_step(70)
    assert job.pod_name(0) == first_pod
    drained, second_pod = job.node(0), job.pod_name(1)
    assert len({tainted, drained, job.node(1)}) == 3
    cluster.untaint(tainted, SPOT_TAINT)
    with cluster.draining(drained):
        job.await_switch(71)
        job.allow(120)

    job.await_step(120)
    job.until(lambda: (job.status["step"], job.status["lastCheckpoint"]["step"]) == (120, 100))
    assert job.pod_name(1) == second_pod
    launcher = cluster.process(second_pod, "trainer")
    _, rank = (child for child in launcher.children() if child.name() != PROCESS_NAME.decode())
    rank.kill()
    job.await_end(3)
    job.allow(STEPS)

    weights, status = job.weights(), job.status
    assert job.counts == (4, 2, 1)
    assert [(end["cause"], end["step"], end["stepsLost"]) for end in status["history"]] == [
        ("Preempted", 31, 0),
        ("Preempted", 71, 0),
        ("RankFailed", 120, 20),
        ("Completed", STEPS, 0),
    ]
    assert [each["step"] for each in job.checkpoints()] == [71, 100, STEPS]

    job.await_event("Succeeded")
    assert not job.events("ColdStart")
    events = iter(f"{reason}: {message}" for reason, message in job.events())
    for expected in [
        "Started: Attempt 1 started: 4 ranks on 2 workers",
        f"Notice: .*{SPOT_TAINT}.*worker 1.*{tainted}",
        "SyncStep: All ranks will save at step 31",
        r"Committed: Committed step 31 \(preemption\)",
        "Preempted: Attempt 1 ended at step 31, with no step lost",
        "Resumed: Attempt 2 resumes from step 31",
        f"Notice: .*worker 0.*{drained}",
        r"Committed: Committed step 71 \(preemption\)",
        "Preempted: Attempt 2 ended at step 71, with no step lost",
        "Resumed: Attempt 3 resumes from step 71",
        "RankFailed: Attempt 3 ended at step 120, with 20 steps lost: rank [23] .*SIGKILL",
        "Resumed: Attempt 4 resumes from step 100",
        r"Committed: Committed step 150 \(final\)",
        "Succeeded: The job finished at step 150",
    ]:
        assert any(re.match(expected, line) for line in events), (
            f"{expected} is not told in its turn"
        )

    with prometheus(tmp_path, cluster.operator.url) as query:
        saves = job.until(lambda: query(f'{SAVES}{{namespace="{cluster.namespace}"}}'))
    assert {labels["reason"]: count for labels, count in saves if count} == {
        "periodic": 2,
        "preemption": 2,
        "final": 1,
    }

    assert Gpt(cluster, "calm", limit=STEPS).apply().weights() == weights
