"""Runs the GPU checks on CPUs, and checks what `make test-gpu` does when it finds no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.devices import unmet_need

ROOT = Path(__file__).parents[2]
CHECKS = sorted(path.name for path in Path(__file__).parent.glob("check_*.py"))


def run_checks(*arguments, **variables):
    command = [sys.executable, "-m", "tests.gpu", *arguments]
    environment = os.environ | variables
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("file", CHECKS)
def test_the_checks_pass_on_cpus(file):
    others = [f"--ignore=tests/gpu/{other}" for other in CHECKS if other != file]

    run = run_checks(*others, LASTSTEP_TEST_DEVICE="cpu")

    report = run.stdout.partition("laststep GPU report")[2]
    assert run.returncode in (0, pytest.ExitCode.NO_TESTS_COLLECTED), run.stdout + run.stderr
    assert re.search(rf"^(passed|not run, needs a GPU): {file}::", report, re.MULTILINE)
    assert "no GPU was used" in report
    assert str(ROOT) not in report


@pytest.mark.slow
def test_the_checks_fail_without_a_gpu():
    run = run_checks(LASTSTEP_TEST_DEVICE="cuda", CUDA_VISIBLE_DEVICES="")

    assert run.returncode != 0
    assert "PyTorch finds no GPU" in run.stderr


@pytest.mark.parametrize(
    ("device", "found", "needs", "unmet"),
    [
        ("cuda", 1, {}, None),
        ("cuda", 1, {"gpus": 2}, "2 GPUs"),
        ("cuda", 8, {"gpus": 2, "cuda": True}, None),
        ("cuda", 8, {"package": "not_installed"}, "the package not_installed"),
        ("cpu", 0, {"gpus": 2}, None),
        ("cpu", 0, {"cuda": True}, "a GPU"),
    ],
)
def test_a_check_is_left_out_only_if_the_machine_lacks_what_it_needs(device, found, needs, unmet):
    assert unmet_need(device, found, **needs) == unmet
