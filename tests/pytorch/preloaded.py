"""Imports, in the server that forks the tests' ranks, all that those ranks would import."""

import gc
import importlib
from pathlib import Path

import torch
import torch.distributed.optim

import tests.pytorch.old_releases  # noqa: F401

for path in Path(__file__).parent.glob("test_*.py"):
    importlib.import_module(f"{__package__}.{path.stem}")

# The first compilation imports much more. One thread, since a fork takes no others along.
torch.set_num_threads(1)
torch.compile(torch.nn.Linear(1, 1), backend="eager")(torch.ones(1))

# A collection in a rank would otherwise visit, and so copy, every page of the above.
gc.freeze()
