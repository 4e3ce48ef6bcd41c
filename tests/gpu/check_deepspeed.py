"""Checks that DeepSpeed's partitions resume from GPU memory, with NCCL."""

import pytest

from tests.frameworks.examples import run_example
from tests.frameworks.outcomes import outcome
from tests.gpu.devices import gpu_count
from tests.stacks.environments import stack_variables
from tests.stacks.rank_processes import run_ranks
from tests.stacks.without_laststep import original, outcome_in


@pytest.mark.needs(cuda=True)
@pytest.mark.parametrize("stage", range(4))
def test_the_example_ends_as_it_does_without_laststep(stage, tmp_path):
    args, ranks, variables = [f"--stage={stage}"], min(gpu_count(), 2), stack_variables("deepspeed")
    calm = run_ranks([original("deepspeed", tmp_path), *args], ranks, variables)

    spec = {"workers": 1, "ranksPerWorker": ranks}
    run = run_example(
        "deepspeed", tmp_path, args=args, spec=spec, env=variables, preempt_at=[5, 15]
    )

    assert (run.counts, outcome(run)) == ((3, 2, 0), outcome_in(calm))
