"""Tests that the elastic example uses each sample once per epoch while it shrinks and grows."""

import json
import shutil
from collections import Counter

import yaml

from tests.e2e.harness.jobs import SPOT_TAINT, Job, spread, write_whole
from tests.e2e.harness.sandbox import CHECKOUT
from tests.e2e.trainers import leashed

FULL = "example.com/full"
SAMPLES, EPOCH_STEPS, EPOCHS = 500, 11, 3


class Elastic(Job):
    """The job of examples/elastic, with a step limit and a journal of its samples."""

    def __init__(self, cluster):
        self.folder = cluster.volume.path / "witness"
        self.folder.mkdir()
        shutil.copy(leashed.__file__, self.folder)
        shutil.copy(CHECKOUT / "tests/e2e/trainers/witnessed.py", self.folder)
        manifest = yaml.safe_load((CHECKOUT / "examples/elastic/job.yaml").read_text())
        # The first attempt has to wait for all three workers.
        manifest["spec"] |= {"minWorkers": 3, "resizeDelay": "0s", "handoverTimeout": "0s"}
        pod = manifest["spec"]["template"]["spec"]
        pod["affinity"] = spread("elastic")
        [trainer] = pod["containers"]
        trainer["command"][1:1] = ["/checkpoints/witness/witnessed.py", "/checkpoints/witness"]
        trainer["workingDir"] = str(CHECKOUT)
        super().__init__(cluster, manifest, cluster.volume.path / "elastic")

    def allow(self, limit):
        """Lets the ranks train up to the step `limit`."""
        write_whole(self.folder / "limit", limit)

    def train_to(self, step, ranks):
        """Raises the step limit, and waits until that many ranks have reached it."""
        self.allow(step)
        self.until(lambda: len(list(self.folder.glob(f"waiting-{step}-*"))) == ranks)

    def await_switch(self, step, reason):
        """Waits until the job has decided to save at this step for this reason."""
        self.until(lambda: self.status["message"] == f"saving at step {step} ({reason})")

    def journal(self, key):
        lines = "".join(path.read_text() for path in self.folder.glob("journal-*")).splitlines()
        return [entry for entry in map(json.loads, lines) if key in entry]


def test_no_sample_is_skipped_or_repeated_and_survivors_resume_from_memory(cluster):
    cluster.patience = 300
    cluster.claim("checkpoints")
    job = Elastic(cluster)
    job.allow(4)
    job.apply().train_to(4, ranks=3)
    job.patch(minWorkers=1)

    for node in cluster.nodes:
        cluster.taint(node, FULL)
    cluster.taint(lost := job.node(0), SPOT_TAINT)
    job.await_switch(5, "preemption")
    job.train_to(15, ranks=2)

    cluster.untaint(lost, SPOT_TAINT)
    cluster.untaint(lost, FULL)
    job.await_switch(16, "resize")
    job.train_to(21, ranks=3)

    cluster.kubectl("scale", "trainingjob", job.name, "--replicas=1")
    job.await_switch(22, "resize")
    job.allow(1000)
    status = job.await_phase("Succeeded")

    assert job.causes == ["Preempted", "Resized", "Resized", "Completed"]
    assert status["step"] == EPOCHS * EPOCH_STEPS
    entries = job.journal("samples")
    ranks = Counter(entry["step"] for entry in entries)
    assert [ranks[step] for step in range(33)] == [3] * 5 + [2] * 11 + [3] * 6 + [1] * 11
    steps = [[s for e in entries if e["step"] == n for s in e["samples"]] for n in range(33)]
    assert [len(step) for step in steps] == ([48] * 10 + [20]) * EPOCHS
    for start in range(0, len(steps), EPOCH_STEPS):
        assert len({s for step in steps[start : start + EPOCH_STEPS] for s in step}) == SAMPLES

    from_memory = {
        (entry["ranks"], entry["rank"])
        for entry in job.journal("read")
        if "/laststep/memory" in entry["read"]
    }
    # The last worker may find the other pods, and their shards, already gone.
    assert from_memory - {(1, 0)} == {(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)}
