"""Multi-process JAX, through `laststep run`."""

from pathlib import Path

import pytest

from tests.frameworks.examples import ONE_POD, run_example
from tests.frameworks.outcomes import SAVED_AT, TWICE, outcome, resumed_at

LEAVES = Path(__file__).parent / "scripts" / "jax_leaves.py"


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return run_example("jax", tmp_path_factory.mktemp("calm"), spec=ONE_POD)


@pytest.mark.slow
def test_it_resumes_exactly(calm, tmp_path):
    run = run_example("jax", tmp_path, preempt_at=TWICE)

    assert (run.counts, resumed_at(run)) == ((3, 2, 0), SAVED_AT)
    assert outcome(run) == outcome(calm)
    assert outcome(run)[0] == 30
    assert len(list(Path(run.checkpoints()[-1]["directory"]).glob("orbax/ocdbt.process_*"))) == 4


@pytest.mark.slow
def test_the_scripts_own_manager_saves_at_the_sync_step(calm, tmp_path):
    own = tmp_path / "own"

    run = run_example("jax", tmp_path, args=["--manager", own], preempt_at=TWICE[:1])

    assert (run.counts, resumed_at(run)) == ((2, 1, 0), [12])
    assert outcome(run) == outcome(calm)
    assert sorted(path.name for path in own.iterdir()) == ["10", "12", "20", "30"]


def test_each_process_gets_its_own_leaves_back_and_an_error_ends_the_attempt(tmp_path):
    spec = {"ranksPerWorker": 1, "maxFailures": 0, "preload": None}

    run = run_example(
        "jax", tmp_path, command=["python", LEAVES, tmp_path], spec=spec, phase="Failed"
    )

    assert sorted(run.printed(r"^rank (\d) has all its leaves back$")) == ["0", "1"]
    assert "rank 1 (worker 1 on local-2) exited with code 1" in run.output
