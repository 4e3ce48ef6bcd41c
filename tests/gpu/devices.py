"""Finds the devices that the checks run on, and decides which checks they can run."""

import importlib.metadata
import importlib.util
import os

import torch

DEVICE = os.environ.get("LASTSTEP_TEST_DEVICE", "cuda")
"""The type of device that the checks use: `cuda`, or `cpu`."""


def backend_of(device):
    """Returns the back end of `torch.distributed` for a type of device."""
    return "nccl" if device == "cuda" else "gloo"


def unmet_need(device, found, *, gpus=1, cuda=False, jax=False, package=None):
    """Returns what a check lacks on a machine with `found` GPUs, or `None` if it can run."""
    if package and not importlib.util.find_spec(package):
        return f"the package {package}"
    if device == "cpu":
        return "a GPU" if cuda else None
    if jax and not importlib.metadata.entry_points(group="jax_plugins"):
        return "JAX's CUDA plugin"
    return f"{gpus} GPUs" if found < gpus else None


def gpu_count():
    """Returns how many GPUs PyTorch can use."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0
