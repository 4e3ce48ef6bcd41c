"""Multi-process JAX, through `laststep run`."""

from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from laststep import Checkpoint, UsageError
from laststep.jax import State
from tests.frameworks.examples import ONE_POD, run_example
from tests.frameworks.outcomes import SAVED_AT, TWICE, outcome, resumed_at

LEAVES = Path(__file__).parent / "scripts" / "jax_leaves.py"


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return run_example("jax", tmp_path_factory.mktemp("calm"), spec=ONE_POD)


@pytest.mark.slow
def test_the_jax_example_resumes_exactly(calm, tmp_path):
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
    alone = tmp_path / "alone"
    alone.mkdir()
    tree = {"key": jax.random.key(5), "same_key": jax.random.key(6), "expert": jnp.full(2, 7)}
    State(tree).save(Checkpoint(alone, str(alone), 1, "resize")).result()

    run = run_example(
        "jax", tmp_path, command=["python", LEAVES, tmp_path], spec=spec, phase="Failed"
    )

    assert sorted(run.printed(r"^rank (\d) has all its leaves back$")) == ["0", "1"]
    assert "rank 1 (worker 1 on local-2) exited with code 1" in run.output
    by_two = Checkpoint(tmp_path / "volume", "volume", 1, "resize", world_size=2)
    grid = jnp.zeros((4, 6), jnp.bfloat16)
    with pytest.raises(UsageError, match="each process has its own local, position"):
        State({"shared": grid, "local": jnp.int32(0), "position": 0}).load(by_two)
