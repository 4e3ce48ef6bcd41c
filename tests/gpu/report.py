"""Writes the report that a user can send us.

It holds only versions, the models of devices, and the checks' names and outcomes. The text of an
error could name a host or a path, so it stays in pytest's own output.
"""

import contextlib
import importlib.metadata
import platform
import subprocess
from pathlib import Path

import torch

PACKAGES = ("laststep", "torch", "triton", "jax", "jaxlib", "lightning", "transformers")


def describe_machine(device):
    """Returns the report's lines on the software and the GPUs."""
    commit = _output("git", "-C", Path(__file__).parent, "describe", "--always", "--dirty")
    lines = [
        f"commit {commit}",
        f"Python {platform.python_version()}",
        f"{platform.system()} {platform.release().partition('-')[0]} {platform.machine()}",
    ]
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            lines.append(f"{package} {importlib.metadata.version(package)}")
    if device != "cuda":
        return [*lines, "no GPU was used"]
    driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    lines.append(f"CUDA {torch.version.cuda}, NCCL {nccl}, driver {driver}")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        lines.append(f"GPU {index}: {gpu.name}, {size}, capability {gpu.major}.{gpu.minor}")
    return lines


def render(machine, outcomes, unmet):
    """Returns the report, given each check's outcome, and the need of each that was left out."""
    failed = sum(outcome != "passed" for outcome in outcomes.values())
    lines = [
        *machine,
        "",
        *(f"{outcome}: {check}" for check, outcome in outcomes.items()),
        *(f"not run, needs {need}: {check}" for check, need in unmet.items()),
        "",
        f"{len(outcomes) - failed} passed, {failed} failed, {len(unmet)} not run",
    ]
    return "\n".join(lines)


def _output(*command):
    """Returns the first line that a command prints, or `unknown`."""
    with contextlib.suppress(OSError, IndexError):
        return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[0]
    return "unknown"
