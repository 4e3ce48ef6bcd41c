"""A job that loses a rank at any point of a step loses no finished step, and ends bit for bit."""

import pytest

from tests.frameworks.examples import ROOT, run_example

pytestmark = pytest.mark.slow

POINTS = ("forward", "backward", "reduced", "update", "updated")


def run(folder, layout, steps, faults=(), *, workers, ranks=1, launcher=(), **checkpoint):
    folder.mkdir()
    spec = {
        "workers": workers,
        "ranksPerWorker": ranks,
        "maxFailures": 20,
        "preload": ["torch", "torch._dynamo", "torch.distributed.fsdp", "laststep.torch"],
        "checkpoint": {"everySteps": None, "every": "1h", "frequentSavePercent": 0} | checkpoint,
    }
    spec["checkpoint"]["rescue"] = "Always"
    if launcher:
        spec["preload"] = None
    script = ["tests/rescue/train.py", layout, steps, folder, *faults]
    command = [*(launcher or ["python"]), *script]
    return run_example("gpt", folder, command=command, spec=spec, env={"PYTHONPATH": ROOT})


def resumed_at(job):
    return [int(step) for step in job.printed(r"loaded step (\d+)")]


def endings(job):
    return sorted(job.printed(r"rank (\d+) ends with (\w+)"))


def calm(tmp_path, layout, steps, ranks):
    found = endings(run(tmp_path / "calm", layout, steps, workers=1, ranks=ranks))
    assert len(found) == ranks
    return found


@pytest.mark.parametrize(("layout", "workers", "ranks"), [("ddp", 3, 1), ("hsdp", 2, 2)])
def test_a_kill_at_any_point_of_a_step_loses_no_step(tmp_path, layout, workers, ranks):
    steps = [7 * (number + 1) for number in range(len(POINTS))]
    victims = [number % (workers * ranks) for number in range(len(POINTS))]
    faults = [f"{s}:{r}:{p}:kill" for s, r, p in zip(steps, victims, POINTS, strict=True)]

    job = run(tmp_path / "job", layout, 40, faults, workers=workers, ranks=ranks)

    assert resumed_at(job) == steps
    assert endings(job) == calm(tmp_path, layout, 40, workers * ranks)
    assert job.summary["differences"] == job.summary["edits"] == []


def test_an_exception_and_a_frozen_rank_lose_no_step_but_a_gpu_error_is_not_rescued(tmp_path):
    faults = ["7:1:reduced:raise", "14:0:update:stop", "21:1:backward:ecc"]

    job = run(tmp_path / "job", "ddp", 25, faults, workers=2)

    assert resumed_at(job) == [7, 14, 14]
    assert "RuntimeError: a bug" in job.output
    assert endings(job) == calm(tmp_path, "ddp", 25, 2)


def test_two_lost_workers_are_rescued_unless_one_was_the_others_partner(tmp_path):
    faults = ["7:0,2:reduced:kill", "14:1,2:reduced:kill"]

    job = run(tmp_path / "job", "ddp", 20, faults, workers=4)

    assert resumed_at(job) == [7, 7]
    assert endings(job) == calm(tmp_path, "ddp", 20, 4)


def test_ranks_under_torchrun_are_rescued(tmp_path):
    faults = ["7:0:updated:kill"]

    job = run(tmp_path / "job", "ddp", 10, faults, workers=2, launcher=["torchrun"])

    assert resumed_at(job) == [7]
    assert endings(job) == calm(tmp_path, "ddp", 10, 2)
