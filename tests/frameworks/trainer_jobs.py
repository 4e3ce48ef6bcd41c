"""Real jobs that the transformers and the lightning example both go through."""

from tests.frameworks.examples import ONE_POD, run_example


def ending(run):
    """The count of updates, and the weights."""
    (updates,), (weights,) = run.printed(r"updates: (\d+)$"), run.printed(r"sha256: (\w+)$")
    return int(updates), weights


def calm_and_preempted(example, folder, *, args, preempt_at):
    runs = [
        run_example(
            example,
            folder / name,
            args=[*args, "--output", folder / name / "output"],
            spec=spec,
            preempt_at=drills,
        )
        for name, spec, drills in [("calm", ONE_POD, []), ("preempted", {}, preempt_at)]
    ]
    assert [run.counts for run in runs] == [(1, 0, 0), (3, 2, 0)]
    assert ending(runs[0]) == ending(runs[1])
    assert runs[1].summary["differences"] == runs[1].summary["edits"] == []
    assert runs[0].step == runs[1].step == ending(runs[0])[0]
    return runs


def killed_stopped_and_resumed(example, folder):
    """Returns the names of the metrics that were reported."""
    script = ["python", "tests/frameworks/scripts/eventful_trainer.py", example, folder / "died"]
    # Not the adapter, which must be imported after the script has wrapped `join`.
    preload = ["transformers.trainer" if example == "transformers" else example, "torch._dynamo"]
    options = {
        "command": [*script, "--output", folder / "output"],
        "spec": {
            "workers": 1,
            "ranksPerWorker": 1,
            "preload": preload,
            "checkpoint": {"everySteps": 3},
        },
    }
    run = run_example(example, folder, **options)
    assert run.counts == (2, 0, 1)
    assert run.summary["differences"] == run.summary["edits"] == []
    assert run.printed(r"joined at (\d+)") == ["0", "3"]
    assert [int(step) for step in run.printed(r"step (\d+), SIG")] == [*range(1, 7), *range(4, 10)]
    assert all("SIG_DFL" in handler for handler in run.printed(r"SIGTERM is (.*)"))
    assert run.step == ending(run)[0] == 9
    assert run.checkpoints()[-1]["reason"] == "stop"

    again = run_example(example, folder, **options)
    assert again.printed(r"joined at (\d+)") == ["9"]
    assert not again.printed(r"step \d+, SIG")
    assert ending(again) == ending(run)
    return set(run.printed(r"reported (\w+)"))
