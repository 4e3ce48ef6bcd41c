import json
from pathlib import Path

import pytest

from laststep._resume_check.drill_variables import kinds
from laststep_common.formats.drill import CARRIED, INDEX
from tests.support.local import laststep, manifest

HERE = Path(__file__).parent


def drill(tmp_path, script, flaw, *flags):
    return laststep("drill", manifest(tmp_path, [HERE / script, flaw]), *flags, cwd=tmp_path)


def verdict(tmp_path, script, flaw, *flags):
    result = drill(tmp_path, script, flaw, "-o", "json", *flags)
    found = json.loads(result.stdout)
    assert result.returncode == (0 if found["same"] else 1)
    return found


@pytest.mark.parametrize(
    ("forgotten", "item", "cause"),
    [
        ("rng", "loss", "a random number generator is not saved (torch)"),
        pytest.param("data", "data", "the data order is not saved", marks=pytest.mark.slow),
        pytest.param(
            "scheduler",
            "schedule",
            "the learning rate scheduler is not saved",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_drill_names_the_first_step_and_what_was_forgotten(tmp_path, forgotten, item, cause):
    found = verdict(tmp_path, "torch_trainer.py", forgotten, "--steps", 5)

    assert (found["steps"], found["resumed_at"], found["first_step"]) == (5, [2], 2)
    assert item in found["first_items"]
    assert found["variables"] == (["position (torch_trainer.py)"] if forgotten == "data" else [])
    causes = found["causes"][len(found["variables"]) :]
    assert [each.partition(":")[0] for each in causes] == [cause]
    assert found["not_compared"] == ["clock"]


def test_an_exact_resume_passes(tmp_path):
    result = drill(tmp_path, "plain_trainer.py", "none")

    assert result.returncode == 0
    assert result.stdout == "Resumed at 5 and 10, the run of 12 steps is the same as a calm one.\n"


def test_a_file_that_differs_in_any_two_runs_is_left_out_and_named(tmp_path):
    found = verdict(tmp_path, "plain_trainer.py", "timestamp")

    assert found["same"]
    assert found["not_compared"] == ["file when"]


def test_the_drill_finds_a_lost_generator_without_a_framework(tmp_path):
    result = drill(tmp_path, "plain_trainer.py", "rng")

    assert result.returncode == 1
    assert "First difference, in step 5 on rank 0:\n  loss: " in result.stdout
    assert "Likely cause: a random number generator is not saved (random)" in result.stdout


def test_a_difference_that_no_metric_shows_is_found_in_the_final_state(tmp_path):
    found = verdict(tmp_path, "plain_trainer.py", "hidden")

    assert (found["same"], found["first_step"]) == (False, None)
    assert found["final_items"] == ["file state.json"]


@pytest.mark.parametrize(
    ("habit", "variables", "cause"),
    [
        ("fetch ahead", ["batch"], "a resume does not restore the variable batch"),
        ("average", ["average"], "a resume does not restore the variable average"),
        pytest.param("counter", ["count"], "the variable count", marks=pytest.mark.slow),
        pytest.param("generator", ["i"], "the loop variable i", marks=pytest.mark.slow),
    ],
)
def test_state_in_a_local_variable_is_named_with_its_step(tmp_path, habit, variables, cause):
    found = verdict(tmp_path, "local_trainer.py", habit, "--steps", 5)

    assert (found["same"], found["resumed_at"], found["first_step"]) == (False, [2], 2)
    assert found["variables"][:1] == [f"{name} (local_trainer.py, train())" for name in variables]
    assert cause in found["causes"][0]


def test_clocks_and_loop_variables_that_no_result_depends_on_pass(tmp_path):
    found = verdict(tmp_path, "local_trainer.py", "none", "--steps", 5)

    assert (found["same"], found["variables"]) == (True, [])


@pytest.mark.slow
def test_a_difference_that_the_job_finds_by_itself_fails_the_drill(tmp_path):
    result = drill(tmp_path, "local_trainer.py", "finding", "--steps", 5)

    assert result.returncode == 1
    assert "Not exact: total at step 2 (attempt 2, rank 0): it is another\n" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flaw", "sign"),
    [
        ("plain_trainer.py", "none", "Resumed at 3 and 6, the run of 12 steps is the same"),
        ("plain_trainer.py", "timestamp", "differs in any two runs: file when"),
        ("plain_trainer.py", "rng", "a random number generator is not saved (random)"),
        ("plain_trainer.py", "hidden", "Different at the end: file state.json"),
        ("plain_trainer.py", "unseeded", "differs from run to run by itself"),
        ("local_trainer.py", "fetch ahead", "batch (local_trainer.py, train()): keep its value"),
        ("local_trainer.py", "average", "does not restore the variable average"),
        ("local_trainer.py", "generator", "the loop variable i"),
        ("local_trainer.py", "finding", "Not exact: total at step 3"),
        ("torch_trainer.py", "data", "the data order is not saved"),
        ("torch_trainer.py", "scheduler", "the learning rate scheduler is not saved"),
    ],
)
def test_kills_reveal_the_same_flaws_as_preemptions(tmp_path, script, flaw, sign):
    result = drill(tmp_path, script, flaw, "--fault", "kill", "--steps", 12)

    assert result.returncode == (0 if flaw in ("none", "timestamp") else 1)
    assert sign in result.stdout
    assert "at step 8 cost 2 steps: attempt 3 resumed the periodic save of step 6" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "flaw", "percent", "resumed"),
    [
        ("--fault freeze --spares 1", "none", 2, (4, "frequent")),
        ("--fault kill", "counter", 2, (4, "frequent")),
        ("--fault kill", "none", 0, (3, "periodic")),
    ],
)
def test_a_loss_resumes_a_frequent_save_if_the_job_makes_them(
    tmp_path, flags, flaw, percent, resumed
):
    checkpoint = {"path": "/data/job", "frequentSavePercent": percent}
    path = manifest(tmp_path, [HERE / "ddp_trainer.py", flaw], workers=2, checkpoint=checkpoint)

    result = laststep("drill", path, *flags.split(), "--steps", 6, "-o", "json", cwd=tmp_path)

    found = json.loads(result.stdout)
    assert [(each["resumed_step"], each["checkpoint"]) for each in found["losses"]] == [resumed]
    assert found["same"] == (flaw == "none")
    assert found["variables"] == (["count (ddp_trainer.py)"] if flaw == "counter" else [])


def test_a_drill_with_kills_refuses_too_few_steps(tmp_path):
    result = drill(tmp_path, "plain_trainer.py", "none", "--fault", "kill", "--steps", 5)

    assert (result.returncode, result.stdout) == (1, "")
    assert "--fault kill needs --steps of at least 6" in result.stderr


def test_only_variables_that_outlive_an_iteration_are_read():
    source = """
best = 0
def train(model):
    for epoch in range(3):
        running = 0
        for i, (x, y) in enumerate(loader):
            loss = sum(each for each in x)
            running += loss
"""
    indices = dict.fromkeys(["epoch", "i", "x", "y"], INDEX)

    assert kinds(source, "train") == {"model": CARRIED, "running": CARRIED, **indices}
    assert kinds(source, "<module>") == {"best": CARRIED}


@pytest.mark.slow
@pytest.mark.parametrize("example", ["transformers", "lightning"])
def test_a_trainer_that_resumes_exactly_passes(example):
    path = f"examples/{example}/job.yaml"
    result = laststep("drill", path, "--steps", 6, "-o", "json", cwd=HERE.parents[1])

    assert result.returncode == 0, result.stdout + result.stderr
    assert "file model.safetensors" not in json.loads(result.stdout)["not_compared"]


def test_a_job_that_differs_by_itself_does_not_pass(tmp_path):
    found = verdict(tmp_path, "plain_trainer.py", "unseeded")

    assert not found["same"]
    assert "differs from run to run by itself" in found["causes"][0]


@pytest.mark.parametrize(
    ("script", "flaw", "message"),
    [
        ("plain_trainer.py", "absent", "never calls laststep.join()"),
        ("plain_trainer.py", "short", "a drill needs 4 steps; the job made 3"),
        ("no_such_trainer.py", "none", "No such file"),
    ],
)
def test_a_job_that_cannot_be_drilled_is_refused(tmp_path, script, flaw, message):
    result = drill(tmp_path, script, flaw)

    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
