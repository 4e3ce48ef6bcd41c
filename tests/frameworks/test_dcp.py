"""Whole jobs on `laststep.dcp.State`, and jobs that start from a DCP folder."""

import subprocess
import sys

import pytest

from tests.frameworks.examples import LASTSTEP, ROOT, run_example
from tests.frameworks.outcomes import SAVED_AT, TWICE, outcome, resumed_at
from tests.frameworks.sources import starting_from
from tests.support.ports import free_ports

pytestmark = pytest.mark.slow


def test_the_example_resumes_exactly_and_so_does_a_job_that_starts_from_its_export(tmp_path):
    [port] = free_ports(1)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "examples/dcp/train.py"]
    plain = subprocess.run(torchrun, cwd=ROOT, capture_output=True, text=True, check=True)

    run = run_example("dcp", tmp_path, preempt_at=TWICE, kill_at=[17])

    assert (run.counts[0], resumed_at(run)[::2], run.summary["differences"]) == (4, SAVED_AT, [])
    assert "updates: {}\nweights sha256: {}".format(*outcome(run)) in plain.stdout

    [saved] = run.directory.glob("step-000000024-*")
    subprocess.run([*LASTSTEP, "export", "--dcp", saved, tmp_path / "step-24"], check=True)
    assert (tmp_path / "step-24/.metadata").is_file()
    spec = starting_from("dcp", tmp_path / "step-24")
    branch = run_example("dcp", tmp_path / "branch", spec=spec)

    assert (resumed_at(branch), outcome(branch)) == ([24], outcome(run))


def test_a_scripts_own_async_saves_go_through_the_memory_tier(tmp_path):
    command = ["python", "tests/frameworks/scripts/own_dcp_calls.py"]
    spec = {"checkpoint": {"peerCopies": "Always", "everySteps": 4}}

    run = run_example("dcp", tmp_path, command=command, spec=spec, preempt_at=["17:1"])

    assert resumed_at(run) == [18]
    assert "in memory: True" in run.output
    assert set(run.printed(r"total: (\[.*?\])")) == {str([435.0 + n for n in range(5)])}
    assert run.checkpoints()[-1]["step"] == 30
