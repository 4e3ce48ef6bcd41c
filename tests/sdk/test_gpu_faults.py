"""What the launcher reports about the GPUs: errors in the ranks' output, and NVML's verdict."""

import os
import signal
import sys

import pytest

from laststep.launcher import gpu_health, logged_errors
from laststep_common import nvml
from laststep_common.protocol.messages import INTERRUPTED_EXIT_CODE, LoggedError
from tests.support.nvml import build
from tests.support.wait import until

WATCHDOG = (
    "[rank12]:[E817 17:40:34.227531918 ProcessGroupNCCL.cpp:1515] [PG 0 (default_pg) Rank 12] "
    "Process group watchdog thread terminated with exception: "
)
ECC = WATCHDOG + "CUDA error: uncorrectable ECC error encountered"
REMOTE = (
    "[rank1]: torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, remote process "
    "exited or there was a network error, NCCL version 2.26.2"
)


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        (ECC, "hardware"),
        (
            "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution",
            "hardware",
        ),
        (
            "[Rank 7] NCCL watchdog thread terminated with exception: CUDA error: unknown error",
            "hardware",
        ),
        ("NCCL WARN Cuda failure 214 'uncorrectable ECC error encountered'", "hardware"),
        ("XlaRuntimeError: INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE", "hardware"),
        (WATCHDOG + "CUDA error: an illegal memory access was encountered", "cuda"),
        ("torch.AcceleratorError: CUDA error: device-side assert triggered", "cuda"),
        ("RuntimeError: CUDA error: unspecified launch failure", "cuda"),
        ("CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", "cuda"),
        (REMOTE, "peer"),
        ("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3", "peer"),
        ("RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer", "peer"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", None),
        ("NCCL WARN Cuda failure 2 'out of memory'", None),
        ("OSError: an error: unknown error", None),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", None),
    ],
)
def test_errors_are_told_apart_by_their_text(line, kind):
    error = logged_errors.find(f"step 3\n{line}\nframe #0: c10::Error::Error\n")
    assert (error and (error.kind, error.line)) == (kind and (kind, line))


def test_a_hardware_error_outranks_the_errors_around_it():
    assert logged_errors.find(f"{REMOTE}\n{ECC}\n{REMOTE}") == LoggedError("hardware", ECC, 12)


def python(script):
    return [sys.executable, "-S", "-c", script]


def test_the_error_is_found_above_a_long_stack_dump(start):
    said = (ECC + "\nframe" * 500).encode()
    launcher = start(python(f"import os; os.write(2, {said!r}); os.abort()"))
    launcher.launch()
    (exit,) = launcher.exits()
    assert (exit.code, exit.error.line) == (-signal.SIGABRT, ECC)
    assert "ECC" not in exit.log
    assert launcher.status.gpu_problem is None


def test_the_error_of_a_rank_that_has_to_be_killed_is_reported(start):
    launcher = start(python(f"import time; print({ECC!r}); time.sleep(600)"))
    launcher.launch()
    launcher.lines(1)
    launcher.order()
    (exit,) = launcher.exits()
    assert (exit.ordered, exit.error.kind) == (True, "hardware")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("nvml"))


@pytest.mark.parametrize(
    ("environment", "problem"),
    [
        ({}, None),
        ({"ACTION": "1"}, "GPU-1 needs a reset"),
        ({"ACTION": "2"}, "GPU-1 needs a reboot of its node"),
        ({"ACTION": "9"}, "GPU-1 needs recovery action 9"),
        ({"ACTION": "1", "NVIDIA_VISIBLE_DEVICES": "GPU-0"}, None),
        ({"OLD_DRIVER": "1"}, None),
        ({"OLD_DRIVER": "1", "REMAP_FAILED": "1"}, "GPU-1 has failed to remap a row of its memory"),
        ({"HANDLE_ERROR": "15"}, "GPU 1 has fallen off the bus"),
        ({"HANDLE_ERROR": "15", "NVIDIA_VISIBLE_DEVICES": "GPU-0"}, None),
        ({"HANDLE_ERROR": "4"}, None),  # no permission
    ],
)
def test_nvml_finds_fault_only_with_the_pods_own_gpus(library, monkeypatch, environment, problem):
    monkeypatch.setattr(nvml, "LIBRARY", str(library))
    for name, value in {"COUNTER": "", **environment}.items():
        monkeypatch.setenv(name, value)
    assert nvml.find_problem(environment) == problem


def test_nvml_without_a_driver_is_no_fault(library, monkeypatch):
    monkeypatch.setattr(nvml, "LIBRARY", str(library))
    assert nvml.find_problem({}) is None


@pytest.mark.parametrize(
    ("code", "problem"), [(1, "GPU-1 needs a reset"), (INTERRUPTED_EXIT_CODE, None), (0, None)]
)
def test_the_ranks_count_as_running_until_nvml_has_answered(start, library, code, problem):
    driver = {"LD_LIBRARY_PATH": str(library.parent), "COUNTER": "", "ACTION": "1"}
    launcher = start(python(f"raise SystemExit({code})"), **driver)
    launcher.launch()
    launcher.exits()
    assert launcher.status.gpu_problem == problem
    launcher.order("second")
    assert launcher.until(lambda status: status.token == "second").gpu_problem is None


def test_a_launcher_obeys_orders_while_the_driver_hangs(start, library):
    launcher = start(python("raise SystemExit(1)"), LD_LIBRARY_PATH=str(library.parent), HANGS="1")
    launcher.launch()
    assert launcher.until(lambda status: status.exits).running
    launcher.order(exit_code=7)
    assert launcher.process.wait(60) == 7


def test_a_driver_that_does_not_answer_is_a_fault(library, monkeypatch):
    monkeypatch.setattr(gpu_health, "has_nvml", lambda: True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    monkeypatch.setenv("HANGS", "1")
    now = 0
    health = gpu_health.GpuHealth(lambda: now)
    health.start()
    health.poll()
    assert (pid := health.pid)
    now = gpu_health.ANSWER_SECONDS
    health.poll()
    assert (health.pid, health.problem) == (None, "the GPU driver has not answered for 20 s")
    assert until(lambda: os.waitpid(pid, os.WNOHANG)[1], 60) == signal.SIGKILL
