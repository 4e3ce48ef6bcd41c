"""Tests what a real Prometheus sees through a preemption, a failure and an operator restart."""

import collections
import math
from datetime import datetime

import pytest

from tests.e2e.harness.jobs import SPOT_TAINT, PlainJob
from tests.e2e.harness.prometheus import prometheus
from tests.e2e.trainers.plain import STEP_SECONDS
from tests.monitoring.queries import COST_FIGURES, dashboard_queries

SAVES = "laststep_checkpoint_save_duration_seconds_count"


def test_prometheus_sees_where_the_time_went(cluster, tmp_path):
    job = PlainJob(cluster)
    own = f'namespace="{cluster.namespace}", training_job="{job.name}"'
    with prometheus(tmp_path, cluster.operator.url) as query:

        def by(label, name):
            return {labels[label]: value for labels, value in query(f"{name}{{{own}}}")}

        job.order("measure")
        job.hold("start")
        job.apply()
        job.until(lambda: by("reason", SAVES)["preemption"] == 0)
        job.release("start")
        job.await_training(1)
        job.save_now()
        job.hold("load")
        cluster.taint(job.node(0), SPOT_TAINT)
        job.await_held("load", attempt=2)
        job.until(lambda: by("part", "laststep_goodput_seconds")["restoring"] > 0)
        job.release("load")
        job.await_training(2)

        cluster.operator.stop()
        job.await_steps(2, count=20)
        cluster.operator.start()
        job.order("exit", rank=1, text=3)
        lost = job.await_end(2)["stepsLost"]
        job.await_training(3)
        job.await_steps(3, count=lost + 10)
        job.until(lambda: query(f"laststep_failures_total{{{own}}} == 1"))

        def without_data():
            return {
                name
                for name, expression in dashboard_queries(cluster.namespace, job.name).items()
                if not any(math.isfinite(value) for _, value in query(expression))
            }

        def only_energy_and_protection_are_missing():
            # This job has no GPU and no prices, and its own state writes straight to the volume.
            assert without_data() == {
                *(f"fleet: {title}: {title}" for title in COST_FIGURES),
                "fleet: Most wasted: {{namespace}}/{{training_job}}",
                "fleet: Smallest savings: {{namespace}}/{{training_job}}",
                "fleet: GPU power: power",
                "job: GPU power: power",
                "fleet: Save duration against the notice: until protected",
                "job: Save duration against the notice: until protected",
                "fleet: Slowest to protect: {{namespace}}/{{training_job}}",
            }
            return True

        job.until(only_energy_and_protection_are_missing)
        status = job.finish()
        job.until(lambda: by("phase", "laststep_phase") == {"Succeeded": 1})

        commits = collections.Counter(each["reason"] for each in job.checkpoints())
        assert commits == {"hint": 1, "preemption": 1, "final": 1}
        assert {reason: count for reason, count in by("reason", SAVES).items() if count} == commits
        # The coordinator's pod went with the save, which is also the first of its series.
        [(_, seen)] = query(f'increase({SAVES}{{{own}, reason="preemption"}}[30m])')
        assert seen >= 1
        [(labels, saved_bytes)] = query(f"laststep_checkpoint_saved_bytes_total{{{own}}}")
        assert not {"pod", "instance"} & labels.keys(), "another replica would begin a new series"
        states = (job.folder / "checkpoints").glob("step-*/state-*")
        assert saved_bytes == sum(path.stat().st_size for path in states)
        assert [
            (labels["source"], labels["outcome"], count)
            for labels, count in query(f"laststep_notices_total{{{own}}} > 0")
        ] == [("taint", "saved", 1)]
        assert query(f"laststep_rescued_work_seconds_total{{{own}}} > 0")

        spent = by("part", "laststep_goodput_seconds")
        created = cluster.get("trainingjob", job.name)["metadata"]["creationTimestamp"]
        life = datetime.fromisoformat(status["completionTime"]) - datetime.fromisoformat(created)
        # Kubernetes cuts the fraction off `completionTime`.
        assert sum(spent.values()) == pytest.approx(life.total_seconds() + 0.5, abs=0.51)
        assert [part for part, seconds in spent.items() if not seconds] == ["suspended"]
        assert spent["repeated_work"] >= 0.5 * lost * STEP_SECONDS
        assert spent["training"] >= 0.5 * status["step"] * STEP_SECONDS

        cluster.delete("trainingjob", job.name)
        job.until(lambda: not query(f"{{{own}}}"), "the job's series to go")
