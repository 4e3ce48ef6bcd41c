"""Runs a function in new processes, as the ranks of a process group with one device each."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from tests.gpu.devices import backend_of


def run_ranks(device, world_size, function, *args):
    """Returns each rank's result of `function(its torch.device, *args)`.

    The processes are spawned, since CUDA does not survive a fork. If one fails, all are ended.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.multiprocessing.spawn(_rank, (folder, device, world_size, function, args), world_size)
        return [torch.load(folder / str(rank), weights_only=False) for rank in range(world_size)]


def _rank(rank, folder, device, world_size, function, args):
    os.environ["LOCAL_RANK"] = str(rank)
    torch.multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    own = torch.device("cuda", rank) if device == "cuda" else torch.device("cpu")
    if device == "cuda":
        torch.cuda.set_device(own)
    dist.init_process_group(
        backend_of(device),
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=180),
    )
    torch.save(function(own, *args), folder / str(rank))
    dist.barrier()
    dist.destroy_process_group()
