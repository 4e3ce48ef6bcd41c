"""Does what a rescue needs on a GPU. Without CUDA, each function does nothing."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import distributed

from laststep._rescue.copier import NoBoundary, NoRescue

_MOST_OF_FREE_MEMORY = 0.4


def require_supported(tensors: Iterable[torch.Tensor], *, is_forced: bool) -> None:
    """Raises `NoRescue` unless the tensors are on CPUs, or on GPUs and the spec has opted in."""
    kinds = {each.device.type for each in tensors} - {"cpu"}
    if kinds - {"cuda"}:
        raise NoRescue(f"the state is on a device of the type {min(kinds - {'cuda'})}")
    if kinds and not is_forced:
        raise NoRescue("on GPUs it is off unless spec.checkpoint.rescue is Always")
    if not all(hasattr(each, "get_error") for each in _nccl_backends()):
        raise NoRescue("with NCCL it needs PyTorch 2.7 or later")


def finish_step() -> None:
    """Waits until the GPU has run the step. Raises `NoBoundary` if a collective has failed."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return
    torch.cuda.synchronize()
    # When NCCL aborts a collective, the update that was queued behind it runs on garbage.
    if any(each.get_error().name != "SUCCESS" for each in _nccl_backends()):
        raise NoBoundary("a collective has failed")


def has_room(tensors: Iterable[torch.Tensor]) -> bool:
    """Returns whether each GPU can well spare the memory for a copy of its part of `tensors`."""
    sizes: collections.Counter[torch.device] = collections.Counter()
    for each in tensors:
        if each.is_cuda:
            sizes[each.device] += each.nbytes
    free = {device: torch.cuda.mem_get_info(device)[0] for device in sizes}
    return all(size <= _MOST_OF_FREE_MEMORY * free[device] for device, size in sizes.items())


@contextlib.contextmanager
def beside_training(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Lets the block read these tensors while the training's stream waits in a collective."""
    with contextlib.ExitStack() as streams:
        for device in {each.device for each in tensors if each.is_cuda}:
            stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            streams.enter_context(torch.cuda.stream(stream))
        yield


def _nccl_backends() -> list[Any]:
    groups = list(distributed.distributed_c10d._world.pg_map)
    with_nccl = [each for each in groups if "nccl" in distributed.get_backend_config(each)]
    return [each._get_backend(torch.device("cuda")) for each in with_nccl]
