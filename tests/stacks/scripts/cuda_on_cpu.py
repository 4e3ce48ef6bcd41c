"""Runs a script with the CPU standing in for its GPU, since Megatron-Core names CUDA throughout.

The CPU's generator is also the "GPU's", so Megatron's tracker decides the dropout masks.
"""

import logging
import runpy
import sys

import torch
import torch.distributed as dist


def on_cpu(function):
    def call(*args, **kwargs):
        if "device" in kwargs and "cuda" in str(kwargs["device"]):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)

    return call


def install():
    from megatron.core.tensor_parallel import random

    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    type_of, init_process_group = torch.Tensor.type, dist.init_process_group
    torch.Tensor.type = lambda self, *to: (
        type_of(self, *to) if to else type_of(self).replace("torch.", "torch.cuda.")
    )
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    dist.init_process_group = lambda *_, **options: init_process_group("gloo", **options)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, **_: torch.set_rng_state(state)
    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # "CPU RNG state changed"


if __name__ == "__main__":
    install()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
