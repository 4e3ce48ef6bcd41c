"""The Accelerate example ends as it does without its three added lines."""

import os
import re
import subprocess
import sys

import pytest

from tests.frameworks.examples import ROOT, run_example
from tests.frameworks.outcomes import outcome, resumed_at
from tests.support.ports import free_ports

pytestmark = pytest.mark.slow


def outcome_without_laststep(folder):
    lines = (ROOT / "examples/accelerate/train.py").read_text().splitlines(keepends=True)
    kept = [line for line in lines if not line.endswith("# added\n")]
    assert len(lines) - len(kept) == 3
    assert "laststep" not in "".join(kept)
    (script := folder / "plain.py").write_text("".join(kept))
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
    ]
    printed = subprocess.check_output(
        [*launch, f"--main_process_port={free_ports(1)[0]}", script],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        text=True,
    )
    return int(re.search(r"updates: (\d+)", printed)[1]), re.search(r"sha256: (\w+)", printed)[1]


def test_it_is_preempted_twice_and_killed_once(tmp_path):
    # An epoch has 8 updates, so one notice saves at an epoch's end and one in its middle.
    run = run_example("accelerate", tmp_path, preempt_at=[7, 11], kill_at=[20])

    assert (run.counts, resumed_at(run)[:2]) == ((4, 3, 0), [8, 12])
    assert outcome(run) == outcome_without_laststep(tmp_path)
    assert run.step == 24
