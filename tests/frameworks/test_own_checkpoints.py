"""Scripts with checkpoint code of their own."""

from pathlib import Path

import pytest

from tests.frameworks.examples import ONE_POD, Run, run_example
from tests.frameworks.notices import await_files, terminate_launcher_of
from tests.frameworks.outcomes import SAVED_AT, TWICE, outcome, resumed_at

HELD = Path(__file__).parent / "scripts" / "held.py"


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    return run_example(
        "unchanged-script", folder, args=["--checkpoint", folder / "run.pt"], spec=ONE_POD
    )


@pytest.mark.slow
def test_a_script_that_never_joins_saves_on_its_signal_and_is_restarted_for_free(calm, tmp_path):
    script = ["examples/unchanged-script/train.py", "--checkpoint", tmp_path / "run.pt"]
    command = ["python", HELD, tmp_path, ",".join(map(str, SAVED_AT)), *script]

    with Run("unchanged-script", tmp_path, command=command, spec={"maxFailures": 0}) as run:
        for worker, updates in enumerate(SAVED_AT):
            await_files(run, tmp_path, f"held-{updates}-*", 4)  # each until its own signal comes
            terminate_launcher_of(tmp_path / f"pid-{2 * worker}")
        run.wait()

    assert run.counts == (3, 2, 0)
    assert run.printed(r"^saved step (\d+)$") == list(map(str, SAVED_AT))
    assert outcome(run) == outcome(calm)
    assert outcome(run)[0] == 30


@pytest.mark.slow
def test_a_save_that_ends_in_a_collective_is_committed_only_after_it(tmp_path):
    calm = run_example("custom-state", tmp_path / "calm", spec=ONE_POD)
    run = run_example("custom-state", tmp_path, spec={"checkpoint": {"keep": 9}}, preempt_at=TWICE)

    assert (run.counts, resumed_at(run)) == ((3, 2, 0), SAVED_AT)
    assert outcome(run) == outcome(calm)
    checkpoints = run.checkpoints()
    assert [checkpoint["step"] for checkpoint in checkpoints] == [10, 12, 20, 24, 30]
    for checkpoint in checkpoints:
        manifest = Path(checkpoint["directory"], "laststep.manifest.json")
        assert '"metadata.json"' in manifest.read_text()
