"""examples/mesh: two pipeline stages, two replicas and two tensor-parallel ranks, as real jobs."""

import pytest

from tests.frameworks.examples import run_example

pytestmark = pytest.mark.slow


def losses(run):
    return {int(step): float(loss) for step, loss in run.printed(r"^step (\d+): loss (\S+)")}


def test_eight_ranks_that_are_preempted_twice_end_bit_for_bit(tmp_path):
    args = ["--steps", 12]
    calm = run_example("mesh", tmp_path / "calm", args=args)
    struck = run_example("mesh", tmp_path / "struck", args=args, preempt_at=[3, "8:1"])
    assert struck.counts == (3, 2, 0)
    assert (struck.summary["differences"], struck.summary["edits"]) == ([], [])
    assert losses(struck) == losses(calm)
    assert losses(calm)[12] < 0.7 * losses(calm)[1]
    [weights] = calm.printed(r"^weights sha256: (\w+)")
    assert struck.printed(r"^weights sha256: (\w+)") == [weights]


def test_another_data_parallel_size_goes_on_with_the_same_losses(tmp_path):
    def run(folder, steps, workers):
        # Dropout's masks depend on how a batch is split.
        args = ["--steps", steps, "--dropout", 0]
        return run_example("mesh", tmp_path / folder, args=args, spec={"workers": workers})

    calm = losses(run("calm", 9, workers=1))
    parts = [run("resized", 3, workers=2), run("resized", 6, 1), run("resized", 9, 2)]
    assert [list(losses(each)) for each in parts] == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    resized = {step: loss for each in parts for step, loss in losses(each).items()}
    assert resized == pytest.approx(calm, abs=1e-4)
    assert [each.summary["differences"] for each in parts] == [[], [], []]
