"""Lets the Trainer use FSDP and DeepSpeed on CPUs. As a program, it then runs a script.

python sharding_on_cpus.py SCRIPT [its arguments]
"""

import os
import runpy
import sys

import accelerate
import torch
from torch.distributed.fsdp import FullyShardedDataParallel


def allow_fsdp():
    """Accelerate turns FSDP on only for accelerators, though it runs on gloo too."""
    plain = accelerate.state.AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        plain(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState().distributed_type = state.distributed_type

    def wrap(self, *args, plain=FullyShardedDataParallel.__init__, **kwargs):
        plain(self, *args, **kwargs | {"device_id": torch.device("cpu")})  # and not cpu:0

    accelerate.state.AcceleratorState.__init__ = init
    FullyShardedDataParallel.__init__ = wrap


def allow_deepspeed():
    """Accelerate finds no ranks for DeepSpeed on CPUs, which would also compile its collectives."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    found = "gloo", accelerate.DistributedType.MULTI_CPU
    accelerate.PartialState._prepare_backend = lambda *_: found


if __name__ == "__main__":
    allow_deepspeed() if os.environ.get("DS_ACCELERATOR") == "cpu" else allow_fsdp()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
