"""Checks that a model under `FullyShardedDataParallel` resumes exactly."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from laststep.torch import State
from tests.gpu.ranks import run_ranks
from tests.pytorch.ranks import checkpoint_at


def build(device, seed, options):
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 8))
    model = FSDP(
        layers, device_id=device, auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), **options
    )
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(device, model, optimizer):
    """Returns the losses of three steps."""
    losses = []
    for _ in range(3):
        losses.append(model(torch.randn(4, 8, device=device)).float().square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).tolist()


def resume_each_variant(device, folder):
    variants = [
        {"use_orig_params": True},
        {"use_orig_params": False},
        {"use_orig_params": True, "sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
        {"use_orig_params": True, "mixed_precision": MixedPrecision(torch.bfloat16)},
    ]
    if device.type == "cuda":  # offloading pins memory
        variants += [each | {"cpu_offload": CPUOffload(True)} for each in variants[:2]]
    for number, options in enumerate(variants):
        model, optimizer = build(device, 0, options)
        state = State(model=model, optimizer=optimizer)
        torch.manual_seed(dist.get_rank())
        train(device, model, optimizer)
        state.save(checkpoint := checkpoint_at(folder / str(number))).result()
        expected = train(device, model, optimizer)

        model, optimizer = build(device, 1, options)
        State(model=model, optimizer=optimizer).load(checkpoint)

        assert train(device, model, optimizer) == expected, options


@pytest.mark.needs(gpus=2)
def test_the_steps_after_a_load_are_those_after_the_save(device, tmp_path):
    run_ranks(device, 2, resume_each_variant, tmp_path)
