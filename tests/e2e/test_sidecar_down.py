"""Tests a notice that arrives while another worker's sidecar is down and cannot vote."""

import contextlib
import time

import psutil

from tests.e2e.harness.background import watching
from tests.e2e.harness.jobs import SIDECAR, PlainJob


def test_timed_saves_go_on_without_a_sidecar_and_the_next_attempt_adopts_the_last(cluster):
    job = PlainJob(cluster, checkpoint={"every": "5s", "keep": 1}).start()
    pod, path = job.pod_name(1), job.folder / "checkpoints"
    job.until(lambda: job.status["lastCheckpoint"])
    with watching(job) as records:
        assert records.wait_for(
            lambda record_cache: record_cache.rounds.decisions[-1].max_unsaved_steps,
            cluster.patience,
        )
    folders = []

    def keep_down_until(condition):
        def check():
            for process in cluster.processes(pod, SIDECAR):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            folders.append(len(list(path.glob("step-*"))))
            return condition()

        job.until(check)

    keep_down_until(lambda: True)
    saves_before = len(job.saves())
    for count in range(1, 5):  # about 40 s
        keep_down_until(lambda count=count: len(job.saves()) >= saves_before + count)
    node, deadline = job.node(0), time.monotonic() + 30
    cluster.annotate(node, "30s")
    keep_down_until(lambda: time.monotonic() > deadline)
    job.hold("save")  # so that the last save is known

    def last_save():
        return min(job.journal("saved", rank, attempt=1)[-1]["step"] for rank in job.ranks)

    keep_down_until(lambda: len(list(path.glob(f"*.step-{last_save():09d}-*/*.done"))) == 2)
    cluster.node(node).power_off()
    job.release("save")

    assert max(folders) <= 4, "the committed one, two that wait, and one that is being written"
    job.await_training(2)
    trained = job.steps(attempt=1)[-1]
    saved = last_save()
    print(f"trained {trained} steps, and resumed at {job.resumed_at(2)}: {job.status['history']}")
    assert job.resumed_at(2) == saved
    # A rank may have run a step that it had not yet reported.
    job.until(lambda: abs(job.status["history"][0]["stepsLost"] - (trained - saved)) <= 10)
    job.finish()
