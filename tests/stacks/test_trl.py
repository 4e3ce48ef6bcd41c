"""TRL's SFT and DPO, with LoRA and QLoRA, on the pretrained distilgpt2."""

from pathlib import Path

import pytest

from tests.stacks.trainer_stacks import check_example, run_tests


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        ("--method=sft", 2),
        ("--method=sft --qlora", 1),
        ("--method=dpo", 1),
        ("--method=dpo --qlora", 1),
    ],
)
def test_the_example_ends_as_without_laststep(tmp_path, arguments, ranks):
    sizes = ["--layers=1", f"--samples={10 * ranks}"]
    run = check_example("trl", tmp_path, ["trl"], [*arguments.split(), *sizes], ranks)

    for checkpoint in run.checkpoints():  # the embeddings alone have 150 MB
        files = Path(checkpoint["directory"]).rglob("*")
        assert sum(each.stat().st_size for each in files) < 10e6


def test_adapters_and_trainers_resume_in_every_form():
    run_tests("trl", "tests/stacks/peft_checks.py")
