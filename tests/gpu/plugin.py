"""Selects the checks that this machine can run, and prints the report. It is a pytest plugin."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.gpu import devices, report

_outcomes, _unmet = {}, {}


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(gpus, cuda, jax, package): see tests/gpu/__init__.py")
    # cuBLAS repeats its results only with a fixed workspace.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if devices.DEVICE == "cuda" and not devices.gpu_count():
        raise pytest.UsageError(
            "PyTorch finds no GPU. If nvidia-smi lists one, the driver may be too old for this "
            "build of PyTorch: choose another with GPU_PACKAGES (see CONTRIBUTING.md)"
        )


@pytest.fixture(scope="session")
def device():
    """Returns the type of device to use: `cuda`, or `cpu`."""
    return devices.DEVICE


@pytest.fixture
def memory():
    """Returns a folder in RAM, for a memory tier."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.hookimpl(trylast=True)  # After `-k` has selected.
def pytest_collection_modifyitems(config, items):
    found = devices.gpu_count()
    for item in items:
        for marker in item.iter_markers("needs"):
            if need := devices.unmet_need(devices.DEVICE, found, **marker.kwargs):
                _unmet[_name(item.nodeid)] = need
    config.hook.pytest_deselected(items=[item for item in items if _name(item.nodeid) in _unmet])
    items[:] = [item for item in items if _name(item.nodeid) not in _unmet]


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _outcomes[_name(report.nodeid)] = report.outcome


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("laststep GPU report")
    machine = report.describe_machine(devices.DEVICE)
    terminalreporter.line(report.render(machine, _outcomes, _unmet))


def _name(nodeid):
    return nodeid.removeprefix("tests/gpu/")
