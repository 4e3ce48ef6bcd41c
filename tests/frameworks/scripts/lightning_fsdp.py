"""Runs examples/lightning-fsdp on any device and, with `WITHOUT_LASTSTEP`, without our callback."""

import os
import runpy
import sys

import lightning

import laststep.lightning
from tests.frameworks.cpu_fsdp import CpuFSDPStrategy

if "cpu" in sys.argv:
    lightning.pytorch.strategies.FSDPStrategy = CpuFSDPStrategy
if os.environ.get("WITHOUT_LASTSTEP"):
    laststep.lightning.Callback = lightning.Callback
runpy.run_path("examples/lightning-fsdp/train.py", run_name="__main__")
