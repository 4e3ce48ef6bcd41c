"""Trains a large state whose steps only sleep. As a script, its arguments are FOLDER and MIB."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import laststep
import laststep.torch
from benchmarks.paced.journal import Journal
from benchmarks.paced.timing import time_saves_and_loads

TENSORS = 64


def make_model(mib, replicated):
    """Returns a model of which each rank holds `mib`: all of it under DDP, or else its shard."""
    tensors = [torch.ones((mib << 20) // 4 // TENSORS) for _ in range(TENSORS)]
    if replicated:
        return DistributedDataParallel(torch.nn.ParameterList(tensors), init_sync=False)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return torch.nn.ParameterList(DTensor.from_local(each, mesh, [Shard(0)]) for each in tensors)


def train(folder, mib, replicated=False, step_seconds=0.1):
    """Trains for ever. Each step sleeps as if for a GPU, and its update has no gradient to add."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    model = make_model(mib, replicated)
    optimizer = torch.optim.SGD(model.parameters())
    state = laststep.torch.State(model=model, optimizer=optimizer)
    time_saves_and_loads(journal := Journal(folder))
    for step in laststep.join(state).steps():
        start = time.time()
        time.sleep(step_seconds)
        dist.barrier()
        computed = time.time() - start
        optimizer.step()
        journal.note("step", step=step + 1, computed=computed)


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]))
