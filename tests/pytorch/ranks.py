"""Runs functions as gloo ranks, forked from one server that has imported torch once."""

import multiprocessing
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from laststep.checkpoint import Checkpoint
from laststep.torch._parallel.ranks import rank_and_world_size

# Not a plain fork: other tests leave threads in the pytest process.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.pytorch.preloaded"])


def run_ranks(world_size, function, *args, **kwargs):
    """Calls `function` on `world_size` gloo ranks, and returns each rank's result."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ranks = [
            CONTEXT.Process(target=_rank, args=(folder, rank, world_size, function, args, kwargs))
            for rank in range(world_size)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(300)
        finally:
            for process in ranks:
                process.kill()
        errors = [path.read_text() for path in sorted(folder.glob("error-*"))]
        assert not errors, "\n".join(errors)
        return [
            torch.load(folder / f"result-{rank}", weights_only=False) for rank in range(world_size)
        ]


def _rank(folder, rank, world_size, function, args, kwargs):
    try:
        multiprocessing.set_start_method("fork", force=True)
        torch.set_num_threads(1)
        dist.init_process_group(
            "gloo",
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=120),
        )
        torch.save(function(*args, **kwargs), folder / f"result-{rank}")
        dist.barrier()
    except BaseException:
        (folder / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")


def checkpoint_at(directory, step=0, *, writers=None, blocking=False):
    """Returns this rank's handle on a checkpoint in `directory`, which `writers` ranks write."""
    rank, world_size = rank_and_world_size()
    return Checkpoint(
        directory,
        str(directory),
        step,
        "manual",
        blocking=blocking,
        rank=rank,
        world_size=writers or world_size,
    )


def same(a, b):
    """Returns whether two values are equal in type, in order and in every bit."""
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(_bytes(a), _bytes(b))
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return repr(a) == repr(b)


def _bytes(tensor):
    dense = tensor.detach().to_dense().resolve_conj()
    return dense.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
