"""Computes a batch's checksum, and prepares collators that have their own random generator."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from laststep.torch._sources.held_generators import referents

_COMPARED_ELEMENTS = 1 << 16


class Fingerprint:
    """A checksum of a batch's tensors. It is computed on demand, since that waits for the GPU."""

    def __init__(self, batch: Any) -> None:
        self._tensors = [(tensor, tensor._version) for tensor in _tensors_in(batch)]

    def value(self) -> int | None:
        """Returns the checksum, or `None` if the batch has no tensor or was changed in place."""
        if not self._tensors or any(each._version != version for each, version in self._tensors):
            return None
        checksum = 0
        for tensor, _ in self._tensors:
            sample = tensor.detach().flatten()[:: tensor.numel() // _COMPARED_ELEMENTS + 1]
            checksum = zlib.crc32(repr((tensor.shape, sample.tolist())).encode(), checksum)
        return checksum


def create_generators_early(loader: Any) -> None:
    """Makes a loader's seeded collators create their random generators before the first batch.

    A Transformers collator with a `seed` otherwise creates its generator at its first batch, which
    would replace the one that a resume has restored. With DataLoader workers, each worker creates
    it as it starts.
    """
    collators = list({id(each): each for each in _seeded_collators(loader.collate_fn, 3)}.values())
    if collators and loader.num_workers:
        loader.worker_init_fn = functools.partial(_start_worker, loader.worker_init_fn, collators)
    elif collators:
        _start_worker(None, [each for each in collators if each.generator is None], 0)


def _start_worker(init: Callable[[int], None] | None, collators: list[Any], number: int) -> None:
    """Starts DataLoader worker `number`: calls `init`, and has each collator create its generator.

    `init` is the loader's original `worker_init_fn`, or `None`.
    """
    if init is not None:
        init(number)
    for collator in collators:
        collator.create_rng()


def _seeded_collators(owner: Any, depth: int) -> Iterator[Any]:
    """Yields the collators with a `seed` that `owner` is or holds, up to `depth` levels down."""
    if hasattr(type(owner), "create_rng"):
        if getattr(owner, "seed", None) is not None:
            yield owner
    elif depth:
        for item in referents(owner).values():
            yield from _seeded_collators(item, depth - 1)


def _tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        if batch.layout == torch.strided and not (batch.is_nested or batch.is_inference()):
            yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors_in(item)
