"""Checks the calls of NVML and of the CUDA driver that other tests make against stand-ins."""

import os
import subprocess
import sys

import pytest
import torch

from laststep.launcher import logged_errors
from laststep_common import nvml

pytestmark = pytest.mark.needs(cuda=True)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_nvml_lists_the_gpus_and_finds_them_healthy():
    own = nvml.own_gpus(list(nvml.Nvml().devices), os.environ)

    assert f"GPU-{torch.cuda.get_device_properties(0).uuid}" in own
    assert nvml.find_problem(os.environ) is None


def test_nvml_counts_the_energy_of_work():
    library, uuid = nvml.Nvml(), f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    before = library.millijoules(uuid)

    torch.cuda._sleep(3_000_000_000)
    torch.cuda.synchronize()

    assert library.millijoules(uuid) > before


def test_a_real_cuda_error_is_recognised_in_a_ranks_output():
    failed = python("import torch; torch.ones(1).cuda()[torch.tensor([9]).cuda()].item()")

    assert logged_errors.find(failed.stderr).kind == "cuda"


@pytest.mark.parametrize(
    ("statement", "problem"),
    [("torch.cuda.is_available()", "None"), ("torch.ones(1).cuda()", "initialises CUDA")],
    ids=["asks for a GPU", "uses a GPU"],
)
def test_the_fork_server_knows_which_imports_allow_a_fork(statement, problem):
    run = python(
        "from laststep.launcher.forkserver import fork_safety as safety\n"
        "known = safety.open_descriptors()\n"
        f"with safety.without_cuda_initialization(): import torch; {statement}\n"
        "print(safety.find_problem(known))"
    )

    assert run.stdout.strip() == problem, run.stderr
