"""Checks laststep.dcp with shards on devices, and torchtitan with its own kernels."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from laststep.dcp import State, StorageReader, StorageWriter
from tests.frameworks.examples import ROOT, run_example
from tests.gpu.ranks import run_ranks
from tests.pytorch.ranks import checkpoint_at, same
from tests.stacks import test_torchtitan as titan
from tests.support.ports import free_ports


def save_and_reshard(device, folder):
    mesh, whole = init_device_mesh(device.type, [2]), torch.arange(63.0).reshape(7, 9)
    state = {"w": distribute_tensor(whole.to(device, copy=True), mesh, [Shard(0)])}
    on_host = dist.new_group(backend="gloo")

    State(state).save(checkpoint_at(folder / "state")).result()
    writer = StorageWriter(folder / "async")
    writing = dcp.async_save(state, storage_writer=writer, process_group=on_host)
    state["w"].zero_()
    writing.result()

    for name in "state", "async":
        target = {"w": distribute_tensor(torch.zeros_like(whole, device=device), mesh, [Shard(1)])}
        dcp.load(target, storage_reader=StorageReader(folder / name))
        assert torch.equal(target["w"].full_tensor().cpu(), whole)


@pytest.mark.needs(gpus=2)
def test_shards_are_copied_before_they_change_and_load_along_another_axis(device, tmp_path):
    run_ranks(device, 2, save_and_reshard, tmp_path)


@pytest.mark.needs(gpus=2, cuda=True)
def test_torchtitan_resumes_exactly_with_flex_attention_and_cuda_graphs(tmp_path):
    [port], plain = free_ports(1), tmp_path / "plain"
    args = ["--module=examples.torchtitan.recipe", "--config=debugmodel", "--training.steps=12"]
    args += ["--training.seq_len=256", "--debug.deterministic", "--checkpoint.enable"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "torchtitan.train"]
    command = [*torchrun, *args, f"--dump_folder={plain}"]
    subprocess.run(command, cwd=ROOT, env=os.environ | titan.variables(), check=True)

    run_example(
        "torchtitan",
        tmp_path,
        command=["python", "-m", "laststep.torchtitan", *args, f"--dump_folder={tmp_path}"],
        spec={"workers": 1, "preload": None},
        env=titan.variables(),
        preempt_at=[2, 8],
        kill_at=[6],
    )

    assert same(titan.saved(tmp_path, 12), titan.saved(plain, 12))
