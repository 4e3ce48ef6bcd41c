import json
import shutil
from pathlib import Path

import pytest

from tests.frameworks.examples import ONE_POD, run_example
from tests.frameworks.outcomes import SAVED_AT, TWICE, outcome, resumed_at

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return run_example("fsdp", tmp_path_factory.mktemp("calm"), spec=ONE_POD)


def test_the_fsdp_example_resumes_exactly(calm, tmp_path):
    run = run_example("fsdp", tmp_path, preempt_at=TWICE)

    assert (run.counts, resumed_at(run)) == ((3, 2, 0), SAVED_AT)
    assert outcome(run) == outcome(calm)
    assert outcome(run)[0] == 30


def test_each_rank_saves_only_its_shard(calm):
    rows = []
    for path in sorted(Path(calm.checkpoints()[-1]["directory"]).glob("rank-*/*.safetensors")):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        rows += [part["shape"] for name, part in header.items() if name.endswith("/0.weight")]

    assert rows == [[8, 16], [8, 16], [8, 16], [6, 16]]


def test_half_the_ranks_continue_with_only_another_rounding(calm, tmp_path):
    shutil.copytree(calm.directory, tmp_path / "checkpoints")
    spec = {"workers": 1, "checkpoint": {"rollback": {"step": 20}}}

    run = run_example("fsdp", tmp_path, spec=spec)

    assert (resumed_at(run), outcome(run)[0]) == ([20], 30)
    [loss], [expected] = (each.printed(r"^loss: (.*)$") for each in (run, calm))
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
