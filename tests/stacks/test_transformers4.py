"""The Trainer's tests, with the last release of Transformers 4."""

import pytest

from tests.stacks.trainer_stacks import check_example, run_tests

# Whole jobs, and what concerns only Transformers 5.
LEFT_OUT = (
    "the_example",
    "a_kill_in_a_save",
    "legacy_names_are_refused",
    "no_fixed_order",
    "SeedableRandomSampler",
    "lightning",
)


@pytest.mark.parametrize(
    "name",
    [
        "transformers",
        "transformers_background",
        "transformers_changes",
        "transformers_data",
        "transformers_edits",
        "transformers_fsdp",
        "transformers_ranks",
        "trainer_script_patterns",
    ],
)
def test_the_trainers_tests_pass(name):
    selection = f"not ({' or '.join(LEFT_OUT)})"
    run_tests("transformers4", f"tests/frameworks/test_{name}.py", "-k", selection)


def test_the_example_ends_as_without_laststep(tmp_path):
    check_example("transformers", tmp_path, ["transformers4"], ["--epochs=2", "--samples=80"], 2)
