"""Tests that the simulator detects each deliberately broken rule."""

import dataclasses

import pytest

from tests.simulation.__main__ import main
from tests.simulation.mutations import remembered_seeds
from tests.simulation.rules import MUTATIONS


def case(mutation):
    marks = [pytest.mark.slow] if mutation.job.get("frequent") or mutation.job.get("probes") else []
    return pytest.param(mutation, id=mutation.name, marks=marks)


@pytest.mark.parametrize("mutation", [case(mutation) for mutation in MUTATIONS])
def test_a_broken_rule_is_caught(mutation):
    """If this has become slow, `python -m tests.simulation --mutations` renews the seeds."""
    assert mutation.find_failing_run(remembered_seeds().get(mutation.name, 0))


def test_a_mutation_whose_text_is_gone_says_so():
    stale = dataclasses.replace(MUTATIONS[0], old="no such text")
    with pytest.raises(LookupError, match="'no such text' 0 times"):
        stale.find_failing_run(0)


def test_the_command_names_a_failing_seed_and_fails(capsys):
    mutation = next(each for each in MUTATIONS if each.name == "a_commit_is_marked")
    with mutation.applied():
        assert main(["--seed", "7", "--faults"]) == 1
    assert capsys.readouterr().out.startswith("seed 7, at ")
    assert main(["--seed", "7", "--faults"]) == 0
