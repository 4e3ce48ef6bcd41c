import pytest

from tests.frameworks.examples import run_example
from tests.frameworks.outcomes import resumed_at


@pytest.mark.slow
def test_a_sweeps_trial_resumes_exactly(tmp_path):
    calm = run_example("sweep", tmp_path / "calm")

    run = run_example("sweep", tmp_path / "preempted", preempt_at=[29, 59])

    assert (run.counts, resumed_at(run)) == ((3, 2, 0), [30, 60])
    assert run.printed("^(?:step|line).*$") == calm.printed("^(?:step|line).*$")
    assert '"updates": 100' in run.output
    assert [checkpoint["step"] for checkpoint in run.checkpoints()] == [60, 100]
