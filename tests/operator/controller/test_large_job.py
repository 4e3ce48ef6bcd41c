"""The benchmark of a large job, at a small size: what it counts, not what it times."""

import subprocess
import sys

import pytest

from tests.operator.controller.helpers import CHECKOUT


@pytest.mark.slow
def test_store_traffic_is_linear_and_a_restart_makes_one_pod():
    command = [sys.executable, "-m", "benchmarks.scale_job", "--workers", "12", "48", "--rounds=1"]
    run = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    rows = run.stdout.rpartition("target\n")[2].splitlines()
    figures = {row[:64].strip(): float(row[64:74]) for row in rows}
    assert figures["pods created after the loss of one"] == 1
    for phase in "round", "commit":
        # Linear is 4, and quadratic 16.
        assert figures[f"{phase}, store traffic: 48 / 12 workers"] < 8
