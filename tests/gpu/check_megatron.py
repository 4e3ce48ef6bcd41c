"""Checks Megatron-Core's resumes with its real CUDA generators, and with NCCL."""

import pytest

from tests.stacks import test_megatron as on_cpus
from tests.stacks.rank_processes import run_cases


@pytest.mark.needs(cuda=True)
def test_the_example_ends_as_it_does_without_laststep(tmp_path):
    on_cpus.assert_example_is_exact(tmp_path, [], 1, 1)


@pytest.mark.needs(cuda=True, gpus=2)
def test_runs_resume_at_each_split(tmp_path):
    cases = [*on_cpus.EXACT, *on_cpus.OTHER_STARTS]

    result_of = run_cases([on_cpus.RUNS], tmp_path, 2, on_cpus.variables(), *cases)

    assert [result_of(case) for case in cases] == [None] * len(cases)
